BEGIN TRANSACTION;
CREATE TABLE patchloop_artifacts (
	run_id TEXT NOT NULL, 
	name TEXT NOT NULL, 
	content BLOB NOT NULL, 
	PRIMARY KEY (run_id, name)
);
INSERT INTO "patchloop_artifacts" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','plan.json',CAST('{
  "summary": "add subtracts",
  "acceptance_criteria": [],
  "steps": [
    {
      "description": "Fix add",
      "files": [],
      "depends_on": []
    }
  ],
  "decline_reason": null,
  "question": null
}
' AS BLOB));
CREATE TABLE patchloop_deliveries (
	"key" TEXT NOT NULL, 
	run_id TEXT, 
	PRIMARY KEY ("key")
);
CREATE TABLE patchloop_entries (
	run_id TEXT NOT NULL, 
	name TEXT NOT NULL, 
	content BLOB NOT NULL, 
	PRIMARY KEY (run_id, name)
);
INSERT INTO "patchloop_entries" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','request',CAST('{"repo":"file:///samples/calc","issue":null,"pull_request":null,"text":"add() subtracts","base":null,"force":false,"create_pr":false,"allow_unproven":false,"allow_github_changes":false,"allow_ready_pr":false,"report_progress":false,"budget_usd":5.0,"candidates":1,"backend":"builtin","rag":false,"sandbox":true,"proof":{"setup_command":null,"test_command":null,"junit":null,"network":false,"accept_test_changes":[]},"patch":null,"replay":false}' AS BLOB));
INSERT INTO "patchloop_entries" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','start',CAST('{"assignment":{"task":{"title":"add() subtracts","body":"","context":"","constraints":[],"number":null,"url":null},"repository":{"location":"file:///samples/calc","name":null,"login":null},"base":null,"branch":null,"start":"","notes":{}},"base":"2372bb85a3e1f385772fd79136bee0c605477c36","branch":"agent/task-add-subtracts"}' AS BLOB));
INSERT INTO "patchloop_entries" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','run/stage/1',CAST('{"value":{"text":"calc.py\n```\ndef add(a, b):\n    return a - b\n\n\ndef double(a):\n    return 2 * a\n```\n\nOther files:\n.patchloop.toml\ntests/check_double.sh\ntests/run.sh","paths":["calc.py"],"files":[{"path":"calc.py","form":"whole","reasons":["defines add","shares the words add"]}],"hints":[],"format":1}}' AS BLOB));
INSERT INTO "patchloop_entries" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','planner/model/1',CAST('{"value":{"response":{"parts":[{"tool_name":"answer","args":"{\"summary\": \"add subtracts\", \"steps\": [{\"description\": \"Fix add\"}]}","tool_call_id":"call_1_0","tool_kind":null,"ui_visibility":null,"id":null,"provider_name":null,"provider_details":null,"part_kind":"tool-call"}],"usage":{"input_tokens":1000,"cache_write_tokens":0,"cache_write_1h_tokens":0,"cache_read_tokens":0,"output_tokens":100,"output_reasoning_tokens":0,"input_audio_tokens":0,"cache_audio_read_tokens":0,"output_audio_tokens":0,"audio_seconds":0.0,"details":{"reasoning_tokens":0},"cost":null},"model_name":"gpt-4o","model_id":null,"timestamp":"2027-01-02T11:12:36.681177Z","request_timestamp":"2027-01-02T11:12:36.557869Z","duration":"PT0.141931S","kind":"response","provider_name":"openai","provider_url":"http://model.invalid/v1/","pricing_provider":null,"canonical_system":"openai","provider_details":{"timestamp":"2027-01-02T11:12:36Z","finish_reason":"tool_calls"},"provider_response_id":"chatcmpl-1","finish_reason":"tool_call","run_id":null,"conversation_id":null,"metadata":null,"workspace_ref":null,"history_digest":null,"failed_attempts":null,"state":"complete"},"usage":{"input_tokens":1000,"output_tokens":100,"cache_read_tokens":0,"cache_write_tokens":0,"steps":1,"priced_usd":0.0035,"unpriced_steps":0}}}' AS BLOB));
INSERT INTO "patchloop_entries" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','run/stage/2',CAST('{"value":"Run the tests with `sh tests/run.sh`. Their dependencies are installed."}' AS BLOB));
INSERT INTO "patchloop_entries" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','coder/model/1',CAST('{"value":{"response":{"parts":[{"tool_name":"edit","args":"{\"path\": \"calc.py\", \"old\": \"a - b\", \"new\": \"a + b\"}","tool_call_id":"call_2_0","tool_kind":null,"ui_visibility":null,"id":null,"provider_name":null,"provider_details":null,"part_kind":"tool-call"}],"usage":{"input_tokens":1000,"cache_write_tokens":0,"cache_write_1h_tokens":0,"cache_read_tokens":0,"output_tokens":100,"output_reasoning_tokens":0,"input_audio_tokens":0,"cache_audio_read_tokens":0,"output_audio_tokens":0,"audio_seconds":0.0,"details":{"reasoning_tokens":0},"cost":null},"model_name":"gpt-4o","model_id":null,"timestamp":"2027-01-02T11:12:37.400426Z","request_timestamp":"2027-01-02T11:12:37.326314Z","duration":"PT0.075342S","kind":"response","provider_name":"openai","provider_url":"http://model.invalid/v1/","pricing_provider":null,"canonical_system":"openai","provider_details":{"timestamp":"2027-01-02T11:12:37Z","finish_reason":"tool_calls"},"provider_response_id":"chatcmpl-2","finish_reason":"tool_call","run_id":null,"conversation_id":null,"metadata":null,"workspace_ref":null,"history_digest":null,"failed_attempts":null,"state":"complete"},"usage":{"input_tokens":1000,"output_tokens":100,"cache_read_tokens":0,"cache_write_tokens":0,"steps":1,"priced_usd":0.0035,"unpriced_steps":0}}}' AS BLOB));
INSERT INTO "patchloop_entries" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','coder/tool/1',CAST('{"value":{"text":"Changed calc.py.","failed":false,"images":[]},"tree":"ZGlmZiAtLWdpdCBhL2NhbGMucHkgYi9jYWxjLnB5CmluZGV4IDk5Mjg4NDguLmI0M2MxNWQgMTAwNjQ0Ci0tLSBhL2NhbGMucHkKKysrIGIvY2FsYy5weQpAQCAtMSw1ICsxLDUgQEAKIGRlZiBhZGQoYSwgYik6Ci0gICAgcmV0dXJuIGEgLSBiCisgICAgcmV0dXJuIGEgKyBiCiAKIAogZGVmIGRvdWJsZShhKToK"}' AS BLOB));
INSERT INTO "patchloop_entries" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','coder/model/2',CAST('{"value":{"response":{"parts":[{"tool_name":"write","args":"{\"path\": \"tests/check_add.sh\", \"content\": \"grep -q ''a + b'' calc.py\\n\"}","tool_call_id":"call_3_0","tool_kind":null,"ui_visibility":null,"id":null,"provider_name":null,"provider_details":null,"part_kind":"tool-call"}],"usage":{"input_tokens":1000,"cache_write_tokens":0,"cache_write_1h_tokens":0,"cache_read_tokens":0,"output_tokens":100,"output_reasoning_tokens":0,"input_audio_tokens":0,"cache_audio_read_tokens":0,"output_audio_tokens":0,"audio_seconds":0.0,"details":{"reasoning_tokens":0},"cost":null},"model_name":"gpt-4o","model_id":null,"timestamp":"2027-01-02T11:12:37.593774Z","request_timestamp":"2027-01-02T11:12:37.565197Z","duration":"PT0.034236S","kind":"response","provider_name":"openai","provider_url":"http://model.invalid/v1/","pricing_provider":null,"canonical_system":"openai","provider_details":{"timestamp":"2027-01-02T11:12:37Z","finish_reason":"tool_calls"},"provider_response_id":"chatcmpl-3","finish_reason":"tool_call","run_id":null,"conversation_id":null,"metadata":null,"workspace_ref":null,"history_digest":null,"failed_attempts":null,"state":"complete"},"usage":{"input_tokens":1000,"output_tokens":100,"cache_read_tokens":0,"cache_write_tokens":0,"steps":1,"priced_usd":0.0035,"unpriced_steps":0}}}' AS BLOB));
INSERT INTO "patchloop_entries" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2','coder/tool/2',CAST('{"value":{"text":"Created tests/check_add.sh.","failed":false,"images":[]},"tree":"ZGlmZiAtLWdpdCBhL2NhbGMucHkgYi9jYWxjLnB5CmluZGV4IDk5Mjg4NDguLmI0M2MxNWQgMTAwNjQ0Ci0tLSBhL2NhbGMucHkKKysrIGIvY2FsYy5weQpAQCAtMSw1ICsxLDUgQEAKIGRlZiBhZGQoYSwgYik6Ci0gICAgcmV0dXJuIGEgLSBiCisgICAgcmV0dXJuIGEgKyBiCiAKIAogZGVmIGRvdWJsZShhKToKZGlmZiAtLWdpdCBhL3Rlc3RzL2NoZWNrX2FkZC5zaCBiL3Rlc3RzL2NoZWNrX2FkZC5zaApuZXcgZmlsZSBtb2RlIDEwMDY0NAppbmRleCAwMDAwMDAwLi42ZTU5ODNmCi0tLSAvZGV2L251bGwKKysrIGIvdGVzdHMvY2hlY2tfYWRkLnNoCkBAIC0wLDAgKzEgQEAKK2dyZXAgLXEgJ2EgKyBiJyBjYWxjLnB5Cg=="}' AS BLOB));
CREATE TABLE patchloop_meta (
	format_version INTEGER
);
INSERT INTO "patchloop_meta" VALUES(1);
CREATE TABLE patchloop_moments (
	run_id TEXT NOT NULL, 
	number INTEGER NOT NULL, 
	at DOUBLE, 
	kind TEXT, 
	text TEXT, 
	PRIMARY KEY (run_id, number)
);
INSERT INTO "patchloop_moments" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2',1,1.79888834677298974995e+09,'status','running');
INSERT INTO "patchloop_moments" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2',2,1.79888834689373469351e+09,'stage','clone: file:///samples/calc');
INSERT INTO "patchloop_moments" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2',3,1.7988883560771369934e+09,'stage','plan');
INSERT INTO "patchloop_moments" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2',4,1.79888835724041199685e+09,'stage','code');
INSERT INTO "patchloop_moments" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2',5,1.7988883575254480839e+09,'tool','edit calc.py');
INSERT INTO "patchloop_moments" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2',6,1.79888835762684845924e+09,'tool','write tests/check_add.sh');
INSERT INTO "patchloop_moments" VALUES('0049ec38-23b4-447e-b34f-b0de043c5db2',7,1.79888835777301049232e+09,'status','interrupted: openai/gpt-4o: HTTP 401, The key has expired. Check OPENAI_API_KEY.');
CREATE TABLE patchloop_runs (
	number INTEGER NOT NULL, 
	run_id TEXT NOT NULL, 
	status TEXT NOT NULL, 
	repo TEXT NOT NULL, 
	artifacts_dir TEXT NOT NULL, 
	title TEXT, 
	reason TEXT, 
	stage TEXT, 
	tool TEXT, 
	model TEXT, 
	verdict TEXT, 
	branch TEXT, 
	pr_url TEXT, 
	url TEXT, 
	worker TEXT, 
	issue INTEGER, 
	cost_usd DOUBLE, 
	priced_usd DOUBLE, 
	tokens BIGINT, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	subject TEXT, 
	ticket TEXT, 
	owner TEXT, 
	place TEXT, 
	takeovers INTEGER, 
	PRIMARY KEY (number), 
	UNIQUE (run_id)
);
INSERT INTO "patchloop_runs" VALUES(1,'0049ec38-23b4-447e-b34f-b0de043c5db2','interrupted','file:///samples/calc','/data/artifacts/0049ec38-23b4-447e-b34f-b0de043c5db2','add() subtracts','openai/gpt-4o: HTTP 401, The key has expired. Check OPENAI_API_KEY.','code','','openai/gpt-4o',NULL,'agent/task-add-subtracts',NULL,NULL,NULL,NULL,0.0105,0.0105,3300,1.79888834677101826665e+09,1.79888835777301049232e+09,'991a2da67d2c3d536e086c525d2c26b3b6aa2c0e6c1df3f402292c729173cc1a',NULL,NULL,'host:/data',0);
CREATE TABLE patchloop_spend (
	day INTEGER NOT NULL, 
	usd DOUBLE, 
	PRIMARY KEY (day)
);
INSERT INTO "patchloop_spend" VALUES(20820,0.0105);
CREATE TABLE patchloop_workers (
	name TEXT NOT NULL, 
	seen_at DOUBLE, 
	concurrency INTEGER, 
	busy INTEGER, 
	PRIMARY KEY (name)
);
CREATE INDEX ix_patchloop_runs_subject ON patchloop_runs (subject);
CREATE INDEX patchloop_runs_by_time ON patchloop_runs (created_at, status);
CREATE INDEX patchloop_runs_by_pr ON patchloop_runs (pr_url);
CREATE INDEX patchloop_runs_by_status ON patchloop_runs (status, number);
CREATE INDEX patchloop_runs_by_repo ON patchloop_runs (lower(repo), number);
COMMIT;
