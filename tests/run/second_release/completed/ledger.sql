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
INSERT INTO "attempts" VALUES('4650f102841b44e1a4c5c5ae3e104ce1','a964f4ff61e1',1,1,'5ca25560-a4df-449b-850b-47f2109f37f5',0,'lab','m','openai-chat',0,200,NULL,NULL,NULL,1798678406.57944,0.009,0.009,NULL,NULL,NULL,1995,0,'[]',1100,70,500,0,0.003,NULL,NULL,NULL,NULL,1,0);
INSERT INTO "attempts" VALUES('af79d18103d04e9da0d84247f333e3a7','a964f4ff61e1',2,1,'05734f16-affa-4e5c-8bd2-cbecfa720dd4',0,'lab','m','openai-chat',0,200,NULL,NULL,NULL,1798678406.62607,0.002,0.002,NULL,NULL,NULL,1955,0,'[]',1100,70,500,0,0.003,NULL,NULL,NULL,NULL,1,0);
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
INSERT INTO "marks" VALUES('a964f4ff61e1','3cba5e265fe04bf1b77ba4e0d3e0e703','lease','',1.79867840597761178018e+09,1.79868110597761178019e+09);
INSERT INTO "marks" VALUES('a964f4ff61e1','4f7883b61f79414db81dd7f63a26e1c8','tool','bash echo ran >> count',1.79867840660627627377e+09,1.79867840661872792243e+09);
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
INSERT INTO "runs" VALUES('a964f4ff61e1',NULL,0,'run','Do the task.','@ROOT@/work','lab','m','[]','hold','5315937f2b1c0f6203d3ebc9cdde3a274833120cf01052b3abe9fc422b52e248','ab97fef15330b46dc9d5d625699934f5d177f693d3029676a64485fdea2a1f1d','25562 115904@00000000-0000-0000-0000-000000000000 @HOST@/4026531836',1.79867840597093057628e+09,2700.0,1.79868092597093057628e+09,1.79867840665598320961e+09,1.79867840671902728079e+09,NULL,NULL,2,2,NULL,NULL,NULL,'{"outcome": "completed", "answer": "The task is done, and this answer is whole.", "error": null, "salvage": null, "notes": [], "unsent_follow_ups": [], "check": null, "denied_tools": [], "reported": null, "exit_status": 0, "elapsed_seconds": 0.741}','completed','pi','[{"name": "lab", "host": "127.0.0.1:40305", "mode": "kept"}]',NULL,NULL,'[]',NULL,'[]',0,2,NULL,0,0.0,0);
CREATE INDEX ix_runs_parent_id ON runs (parent_id);
CREATE INDEX ix_runs_started_at ON runs (started_at);
CREATE INDEX ix_attempts_run_turn ON attempts (run_id, turn);
CREATE INDEX ix_attempts_run_tallied ON attempts (run_id, tallied);
COMMIT;
