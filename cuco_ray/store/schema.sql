-- Rows are added in the order of `seq`, and never change. Only `progress` is overwritten, and a trial
-- that the machine kept from being judged, or whose full check was put off, gives way to a later row with its id.

-- The last value of a name counts: job, source, arguments, seeds, config, hardware, started, moved_after,
-- retried_within, result.
-- Every value counts of config_file, written (digests of the output files) and recheck (an export's own verdict).
CREATE TABLE facts (seq INTEGER PRIMARY KEY, name TEXT NOT NULL, value TEXT NOT NULL);

-- What an island asked for. A plan with no trial is taken up again on resume.
CREATE TABLE plans (seq INTEGER PRIMARY KEY, id INTEGER NOT NULL UNIQUE, plan TEXT NOT NULL);

-- Long texts repeat (the stable part of every prompt), so messages hold their hashes.
CREATE TABLE texts (seq INTEGER PRIMARY KEY, hash TEXT NOT NULL UNIQUE, text TEXT NOT NULL);

CREATE TABLE exchanges (
  seq INTEGER PRIMARY KEY,
  key TEXT NOT NULL UNIQUE,
  candidate INTEGER,
  purpose TEXT NOT NULL,
  model TEXT NOT NULL,
  temperature REAL,
  messages TEXT NOT NULL,
  reply TEXT NOT NULL,
  truncated INTEGER NOT NULL,
  prompt_tokens INTEGER NOT NULL,
  reply_tokens INTEGER NOT NULL,
  cost REAL NOT NULL,
  seconds REAL NOT NULL
);
CREATE INDEX exchanges_by_candidate ON exchanges (candidate);

CREATE TABLE trials (
  seq INTEGER PRIMARY KEY,
  id INTEGER NOT NULL UNIQUE,
  elapsed REAL NOT NULL,
  status TEXT NOT NULL,
  stage TEXT NOT NULL,
  depth TEXT NOT NULL,
  speedup REAL,
  fingerprint TEXT,
  verdict TEXT NOT NULL,
  candidate TEXT NOT NULL
);
CREATE INDEX trials_by_fingerprint ON trials (fingerprint);
CREATE INDEX trials_by_speedup ON trials (speedup);

-- A finalist is measured once, and again only if the run moves to other hardware or headers, or to a stricter judge.
CREATE TABLE finals (seq INTEGER PRIMARY KEY, id INTEGER NOT NULL, verdict TEXT NOT NULL);
CREATE INDEX finals_by_id ON finals (id);

CREATE TABLE events (seq INTEGER PRIMARY KEY, elapsed REAL NOT NULL, text TEXT NOT NULL);

CREATE TABLE progress (seq INTEGER PRIMARY KEY CHECK (seq = 1), value TEXT NOT NULL);
