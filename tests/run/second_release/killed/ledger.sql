BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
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
	message TEXT, 
	request_id TEXT, 
	begun BOOLEAN DEFAULT 0 NOT NULL, 
	tallied BOOLEAN DEFAULT 0 NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(run_id) REFERENCES runs (id) ON DELETE CASCADE
);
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
INSERT INTO "marks" VALUES('d72bb72563ce','76c90d0ce95648e9ab8b8c79b33db942','lease','',1.79867840744727849966e+09,1.79868110744727849954e+09);
INSERT INTO "marks" VALUES('d72bb72563ce','4c0ecd4ab9914d05b4ac93154c9ef5c0','tool','Bash echo ran >> count',1.79867840792603969572e+09,1.79867840803380107887e+09);
INSERT INTO "marks" VALUES('d72bb72563ce','96682551117443e78d3322af6740eeed','tool','Bash echo begun >> second; sleep 60',1.7986784080492551327e+09,NULL);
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
	outcome TEXT, 
	agent TEXT, 
	routes JSON DEFAULT '[]' NOT NULL, 
	branch TEXT, 
	origin TEXT, 
	notes JSON DEFAULT '[]' NOT NULL, 
	reported JSON, 
	earlier JSON DEFAULT '[]' NOT NULL, 
	first_turn INTEGER DEFAULT '0' NOT NULL, 
	protocol INTEGER DEFAULT '1' NOT NULL, 
	stop_asked TEXT, 
	refused_calls INTEGER DEFAULT '0' NOT NULL, 
	tallied_usd DOUBLE DEFAULT '0' NOT NULL, 
	turns_past_cap INTEGER DEFAULT '0' NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(parent_id) REFERENCES runs (id) ON DELETE CASCADE, 
	UNIQUE (token_hash), 
	UNIQUE (key_hash)
);
INSERT INTO "runs" VALUES('d72bb72563ce',NULL,0,'run','Do the task.','@ROOT@/state/worktrees/d72bb72563ce','',NULL,'[]','hold','9365c74e5d879a74a1530260b2f2f8df98130e5c172cff7d57e94f528f5da004','f0713734292f9f08ea85112f078c7fce0b7fb6c56c8dceee92b04deec47832e5','25594 116044@00000000-0000-0000-0000-000000000000 @HOST@/4026531836',1.79867840744005370139e+09,2700.0,1.79868092744005370143e+09,1.79867840809994554516e+09,1.79867841130173635485e+09,NULL,NULL,0,0,NULL,NULL,NULL,'{"outcome": "lost", "answer": null, "error": {"cause": "stopped", "message": "The tideover process that ran this was killed."}, "salvage": "refs/heads/tideover/d72bb72563ce", "notes": [], "unsent_follow_ups": [], "check": null, "denied_tools": [], "reported": null, "exit_status": null, "elapsed_seconds": null}','lost','claude','[{"name": "anthropic", "host": "127.0.0.1:39785", "mode": "direct"}]','tideover/d72bb72563ce','@ROOT@/work','[]','{"turns": 2, "usage": {"input_tokens": 2200, "output_tokens": 2, "cache_read_tokens": 1000, "cache_write_tokens": 0}, "cost_usd": null}','[]',0,2,NULL,0,0.0,0);
CREATE INDEX ix_runs_parent_id ON runs (parent_id);
CREATE INDEX ix_runs_started_at ON runs (started_at);
CREATE INDEX ix_attempts_run_tallied ON attempts (run_id, tallied);
CREATE INDEX ix_attempts_run_turn ON attempts (run_id, turn);
COMMIT;
