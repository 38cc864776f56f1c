BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE attempts (
	id TEXT NOT NULL, 
	run_id TEXT NOT NULL, 
	turn INTEGER NOT NULL, 
	number INTEGER NOT NULL, 
	call TEXT, 
	target INTEGER NOT NULL, 
	provider TEXT NOT NULL, 
	model TEXT NOT NULL, 
	wire TEXT NOT NULL, 
	open BOOLEAN NOT NULL, 
	status INTEGER, 
	cause TEXT, 
	detail TEXT, 
	sign TEXT, 
	started_at DOUBLE NOT NULL, 
	elapsed_seconds DOUBLE NOT NULL, 
	ttft_seconds DOUBLE, 
	retry_after DOUBLE, 
	wait_seconds DOUBLE, 
	gave_up JSON, 
	provider_bytes BIGINT NOT NULL, 
	keepalives INTEGER NOT NULL, 
	silences JSON NOT NULL, 
	input_tokens BIGINT, 
	output_tokens BIGINT, 
	cache_read_tokens BIGINT, 
	cache_write_tokens BIGINT, 
	cost_usd DOUBLE, 
	estimate_usd DOUBLE, 
	reserved_usd DOUBLE, 
	PRIMARY KEY (id), 
	FOREIGN KEY(run_id) REFERENCES runs (id) ON DELETE CASCADE
);
INSERT INTO "attempts" VALUES('83788aec8e124abeb0fc5b4ba26447fb','ce6ed7e69f2f',1,1,'5fba6805-768c-4e6d-8016-38c54f76183b',0,'lab','m','openai-chat',0,200,NULL,NULL,NULL,1.79826872163951230051e+09,0.011,0.011,NULL,NULL,NULL,1995,0,'[]',1100,70,500,0,0.003,NULL,NULL);
INSERT INTO "attempts" VALUES('2c82476c9c5a47df929c71869c4f38bc','ce6ed7e69f2f',2,1,'c43ebb01-acc1-4375-98da-941fd16ab79e',0,'lab','m','openai-chat',0,200,NULL,NULL,NULL,1.79826872174325346951e+09,0.003,0.003,NULL,NULL,NULL,1172,0,'[]',1100,70,500,0,0.003,NULL,NULL);
CREATE TABLE marks (
	run_id TEXT NOT NULL, 
	id TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	label TEXT NOT NULL, 
	started_at DOUBLE NOT NULL, 
	ended_at DOUBLE, 
	PRIMARY KEY (run_id, id), 
	FOREIGN KEY(run_id) REFERENCES runs (id) ON DELETE CASCADE
);
INSERT INTO "marks" VALUES('ce6ed7e69f2f','32a307e7e2834bcfa0c1c2d5bb7513a7','lease','',1.79826872071579623229e+09,1.79827142071579623217e+09);
INSERT INTO "marks" VALUES('ce6ed7e69f2f','56892753721743eb9002a77b0f6d71ca','tool','bash echo ran >> count',1.79826872167755293843e+09,1.79826872169938468937e+09);
INSERT INTO "marks" VALUES('ce6ed7e69f2f','d7b4e55073b7436ebb95dfe0ddec58d3','finale','its budget is used up; asking for a write-up',1.79826872172164654731e+09,1.79826872182379245753e+09);
CREATE TABLE runs (
	id TEXT NOT NULL, 
	parent_id TEXT, 
	carved BOOLEAN NOT NULL, 
	kind TEXT NOT NULL, 
	title TEXT NOT NULL, 
	directory TEXT, 
	provider TEXT NOT NULL, 
	model TEXT, 
	fallbacks JSON NOT NULL, 
	delivery TEXT NOT NULL, 
	token_hash TEXT NOT NULL, 
	key_hash TEXT NOT NULL, 
	owner TEXT, 
	started_at DOUBLE NOT NULL, 
	lease_seconds DOUBLE NOT NULL, 
	loop_ends_at DOUBLE NOT NULL, 
	seen_at DOUBLE NOT NULL, 
	ended_at DOUBLE, 
	max_turns INTEGER, 
	max_cost DOUBLE, 
	turns INTEGER NOT NULL, 
	turns_spent INTEGER NOT NULL, 
	reissue INTEGER, 
	finale_turns INTEGER, 
	stop JSON, 
	ending JSON, 
	PRIMARY KEY (id), 
	FOREIGN KEY(parent_id) REFERENCES runs (id) ON DELETE CASCADE, 
	UNIQUE (token_hash), 
	UNIQUE (key_hash)
);
INSERT INTO "runs" VALUES('ce6ed7e69f2f',NULL,0,'run','Do the task.','@ROOT@/work','lab','m','[]','hold','f267a075f34efb27d927bee4ec1ee761ebdb6e9c20b81f7f13099c2246b6ee0b','a03f5fd44becb490037e852606d4701b9869b3104b3d064216695132a7a66df8','24545 1798268718.26 host/4026531836',1.79826872071538543694e+09,2700.0,1.79826890172582101821e+09,1.79826872182794213293e+09,1.79826872183062601087e+09,1,NULL,2,2,NULL,2,NULL,'{"outcome": "limit_reached", "answer": "Here is my write-up.", "error": {"cause": "limit_reached", "message": "The lease''s cap of 1 turn is reached."}, "salvage": null, "notes": ["No snapshot was taken: this is not a git repository. The files are as the agent left them."], "unsent_follow_ups": ["Then this."]}');
CREATE INDEX ix_runs_started_at ON runs (started_at);
CREATE INDEX ix_runs_parent_id ON runs (parent_id);
CREATE INDEX ix_attempts_run_turn ON attempts (run_id, turn);
COMMIT;
