# One pod for each task of a task file. A pod that is evicted starts again, and goes on from its output.
# It needs the secret `tideover-keys`, and a volume claim `tideover-results` that several pods can write to at once.
apiVersion: batch/v1
kind: Job
metadata:
  name: tideover
spec:
  completionMode: Indexed
  completions: 6 # the number of tasks, which `tideover batch FILE --dry-run` lists
  parallelism: 3
  activeDeadlineSeconds: 28800 # a pod that starts again gets a new lease, so this bounds the night
  backoffLimitPerIndex: 3
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction is no failure
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: FailIndex # the task did not complete, or was refused: another try would end the same way
        onExitCodes:
          containerName: task
          operator: In
          values: [1, 2]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      containers:
        - name: task
          image: registry.example.com/tideover-worker # yours: tideover, git, the agent, and what the checks need
          command:
            - /bin/sh
            - -ec
            - |
              number=$((JOB_COMPLETION_INDEX + 1))
              git clone --quiet "$REPOSITORY" "$HOME/project" || exit 75 # worth another try
              cd "$HOME/project"
              git checkout --quiet --detach "$COMMIT"
              exec tideover batch "$TASKS" --only "$number" --lease 2h --output "$RESULTS/task-$number"
          env:
            - { name: REPOSITORY, value: "https://git.example.com/team/project.git" }
            - { name: COMMIT, value: "0123456789abcdef0123456789abcdef01234567" } # no branch, which could move
            - { name: TASKS, value: tasks.md }
            - { name: RESULTS, value: /results }
            - { name: HOME, value: /home/task }
          envFrom:
            - secretRef:
                name: tideover-keys # such as ANTHROPIC_API_KEY
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          volumeMounts:
            - { name: results, mountPath: /results }
            - { name: home, mountPath: /home/task }
      volumes:
        - name: results
          persistentVolumeClaim:
            claimName: tideover-results
        - name: home
          emptyDir: {}
