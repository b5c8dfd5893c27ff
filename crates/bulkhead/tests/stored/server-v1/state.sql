BEGIN TRANSACTION;
CREATE TABLE keys (name TEXT PRIMARY KEY, value BLOB NOT NULL);
INSERT INTO "keys" VALUES('access',X'E65A8423DF9CB5016818FDD6CA4A20A9DFE5CC34DDA1F8AC941A2BAD2F2F41F0');
CREATE TABLE sandboxes (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL,
    record TEXT NOT NULL
);
INSERT INTO "sandboxes" VALUES(1,'puuc76hdha4j3aqi4svu36qg','acme','{"created_ms":1798212998462,"timeout":{"secs":3600,"nanos":0},"expires_ms":null,"on_timeout":"pause","paused":true,"auto_resume":false,"public":false,"image":null,"metadata":{"k":"v"},"extra":{},"holders":[1],"imposed":[],"contexts":[{"info":{"id":"mknkn0cu8665op9rpkf6b2ej","language":"python","folder":"/tmp"},"busy":false}],"reading":{"at_ms":1798213000313,"uptime_ms":1769,"cpu_ms":80,"sent":0,"received":0}}');
CREATE TABLE snapshots (
    tenant TEXT NOT NULL, name TEXT NOT NULL, stored TEXT NOT NULL, sandbox TEXT NOT NULL,
    image TEXT, created_ms INTEGER NOT NULL, PRIMARY KEY (tenant, name)
);
INSERT INTO "snapshots" VALUES('acme','first','kbcrd28rnor7m0qbtg06fmr2','puuc76hdha4j3aqi4svu36qg',NULL,1798212999489);
CREATE TABLE tokens (
    id INTEGER PRIMARY KEY AUTOINCREMENT, hash BLOB NOT NULL UNIQUE, name TEXT NOT NULL,
    created_ms INTEGER NOT NULL, revoked_ms INTEGER, terms TEXT NOT NULL
);
INSERT INTO "tokens" VALUES(1,X'28960130BFD3EFD72A9D4CCFD0715CB88007FB9AC93ADDC9CF0601858C9A0776','first',1798212997923,NULL,'{"tenant":"acme","operator":false,"expires_ms":null,"ceiling":{"tier":null,"memory":268435456,"millicpus":null,"pids":null,"disk":null,"timeout":{"secs":3600,"nanos":0},"gpu":null,"allow":["a.test"],"deny":[],"secrets":null,"logins":null,"screen":null,"tools":["run_code","bash","files"],"env":{}},"secrets":[{"name":"KEY","hosts":["a.test"],"source":{"vault":"KEY"},"optional":false,"headers":[],"query":[],"prefix":null,"database_tls":true,"budget":{"requests":null,"rate":null,"expires":null}}],"logins":null,"quotas":{"sandboxes":7,"snapshots":200,"memory_bytes":null,"cpu_seconds":null,"rate":2000}}');
INSERT INTO "tokens" VALUES(2,X'B9F4C616124324595871698D518F3E37968ED43DEC89C4DB50DCADB368DE8F01','second',1798212997978,1798212998043,'{"tenant":"second","operator":false,"expires_ms":null,"ceiling":{"tier":null,"memory":null,"millicpus":null,"pids":null,"disk":null,"timeout":null,"gpu":null,"allow":null,"deny":[],"secrets":null,"logins":null,"screen":null,"tools":null,"env":{}},"secrets":null,"logins":null,"quotas":{"sandboxes":2000,"snapshots":200,"memory_bytes":null,"cpu_seconds":null,"rate":2000}}');
CREATE TABLE usage (
    number INTEGER PRIMARY KEY AUTOINCREMENT, tenant TEXT NOT NULL, sandbox TEXT NOT NULL,
    call TEXT, started_ms INTEGER NOT NULL, wall REAL NOT NULL, cpu REAL NOT NULL,
    gb REAL NOT NULL, gpu REAL NOT NULL, sent INTEGER NOT NULL, received INTEGER NOT NULL
);
INSERT INTO "usage" VALUES(1,'acme','puuc76hdha4j3aqi4svu36qg','command',1798212999215,0.036,0.004,0.009,0.0,6,0);
INSERT INTO "usage" VALUES(2,'acme','puuc76hdha4j3aqi4svu36qg',NULL,1798212998462,1.76900000000000012789e+00,0.08,4.42250000000000031974e-01,0.0,0,0);
CREATE UNIQUE INDEX live_names ON tokens (name) WHERE revoked_ms IS NULL;
CREATE UNIQUE INDEX own_usage ON usage (tenant, sandbox) WHERE call IS NULL;
CREATE INDEX call_usage ON usage (sandbox);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('tokens',2);
INSERT INTO "sqlite_sequence" VALUES('sandboxes',1);
INSERT INTO "sqlite_sequence" VALUES('usage',2);
COMMIT;
