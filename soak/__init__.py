"""A seeded chaos run, with a checker that accounts for every sample. docs/testing.md says how to run it.

The four hosts are a catalog, two stores, and one with no node. Each node has 6 MiB of memory, `node_timeout=2`, and a
small tmpfs each for `spill_dir` and `data_dir`. Four producers write payloads, two scorers add a field, and three
trainers read both: as views, into slots, and over TCP alone. An auditor stalls for 3 s in every 7, so that nodes spill.
`soak.job` runs beside them, and adds its own faults and violations.

A round is one to three overlapping faults of 0.1 to 4 s each, or 10 to 16 s for a pause, and every sample must be
accounted for before the next round. A store, a producer and two consumers are never killed, nor is the catalog in the
second half of a long run, so that leaks have time to show.

Producers give the checker each payload's CRC-32 before they put it, and consumers that of what they received. These are
the violations:

- wrong byte, never put: a delivered field differs from what was put, or its key is unknown.
- unreported loss: a put returned, or was seen in part, and some task got neither the sample nor a `SampleLost`. Only
  the catalog's death excuses that, for a stream that is not durable or a put that had not succeeded.
- needless loss: a `SampleLost` with no cause. A cause is one killed node for the plain stream, and two for
  `replicas=2`. The durable stream has none. `rejoin_timeout` outlasts every fault, so no pause or cut is a cause.
- failed drain: a store got SIGTERM and did not hand over everything, though the catalog was not killed meanwhile.
- refused put applied: a put raised `Timeout`, or said that it was not applied, yet it was delivered.
- acknowledged twice: two awaited `ack()` calls of one task succeeded for one sample. Redeliveries are only counted.
- hang: after a heal, the cluster is not whole, or some worker does not move on some stream.
- crash, traceback: a process ended by itself, or met a kind of error that no fault explains. The other kinds are
  counted, and allowed at any time.
- leak: after the streams have ended, a node still has samples, memory or spill space in use.
- growth: between the second and the last quarter of a process's life, its median rose by more than 32 MiB, 16
  descriptors or 8 threads. Lives under 4 minutes get three times that, and those under 40 s are not judged.
"""
