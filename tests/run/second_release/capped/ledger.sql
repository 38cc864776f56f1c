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
INSERT INTO "attempts" VALUES('134f85fdf3fd4cff9774c55b993ecc12','38d5a5b7b560',1,1,'ba312b2f-e1b6-4b62-8d1e-891bfd673823',0,'lab','m','openai-chat',0,200,NULL,NULL,NULL,1798678405.15191,0.011,0.01,NULL,NULL,NULL,1995,0,'[]',1100,70,500,0,0.003,NULL,NULL,NULL,NULL,1,0);
INSERT INTO "attempts" VALUES('072bd1c3a50247caaefb2e9475e846cc','38d5a5b7b560',2,1,'6bb6b302-1c14-4e6e-a40f-34292a85738e',0,'lab','m','openai-chat',0,200,NULL,NULL,NULL,1798678405.25294,0.003,0.003,NULL,NULL,NULL,1172,0,'[]',1100,70,500,0,0.003,NULL,NULL,NULL,NULL,1,0);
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
INSERT INTO "marks" VALUES('38d5a5b7b560','9a5443669c9b41b28d9c13813a4f2737','lease','',1.79867840450873136518e+09,1.79868110450873136519e+09);
INSERT INTO "marks" VALUES('38d5a5b7b560','52e9364687504c5587cf00df43460278','tool','bash echo ran >> count',1.79867840518101906781e+09,1.79867840519334530827e+09);
INSERT INTO "marks" VALUES('38d5a5b7b560','ed31495b61f24c7fad2a0b4db9423e80','finale','its budget is used up; asking for a write-up',1.79867840523642492293e+09,1.79867840533135604861e+09);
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
INSERT INTO "runs" VALUES('38d5a5b7b560',NULL,0,'run','Do the task.','@ROOT@/work','lab','m','[]','hold','1173998530233b549f048540d863c5de4c700a209afe377b6a8f9f9c5dbcb768','1e81a0462e58ae93dc897f62873034272eef17f10407715d3bed26d539aec4c0','25525 115754@00000000-0000-0000-0000-000000000000 @HOST@/4026531836',1.79867840450229144093e+09,2700.0,1.79867858523652482038e+09,1.79867840533468031881e+09,1.79867840533641982084e+09,1,NULL,2,2,NULL,2,NULL,'{"outcome": "limit_reached", "answer": "Here is my write-up.", "error": {"cause": "limit_reached", "message": "The lease''s cap of 1 turn is reached."}, "salvage": null, "notes": ["No snapshot was taken: this is not a git repository. The files are as the agent left them."], "unsent_follow_ups": ["Then this."], "check": {"command": "test -e finished", "passed": false, "rounds": 0}, "denied_tools": [], "reported": null, "exit_status": 124, "elapsed_seconds": 0.826}','limit_reached','pi','[{"name": "lab", "host": "127.0.0.1:40895", "mode": "kept"}]',NULL,NULL,'[]',NULL,'[]',0,2,NULL,1,0.0,1);
CREATE INDEX ix_runs_parent_id ON runs (parent_id);
CREATE INDEX ix_runs_started_at ON runs (started_at);
CREATE INDEX ix_attempts_run_tallied ON attempts (run_id, tallied);
CREATE INDEX ix_attempts_run_turn ON attempts (run_id, turn);
COMMIT;
