"""A job like GRPO's, on a durable stream of its own, beside the other streams and under the same faults.

Two rollout workers start groups of four episodes inside `pace`, with a shared prompt, and append a few turns to each.
Some blocks raise. Each worker also looks for abandoned episodes, which it resumes, restarts or leaves to go stale. Two
reward workers filter groups with `drop`, in batches that do not divide the trainer's. One to three ranks train in
lockstep, with accumulation, and rank 0 writes checkpoints.

Each round of faults also kills, freezes or pauses one of those, or kills them all. The job then goes back to its last
checkpoint, perhaps on another number of ranks: by `restore`, or by `advance(rewind=True)` on the stream as it is. That
happens only in the first half of a long run, so that leaks have time to show.

Each turn holds its attempt, its version and a checksum of the turns that its writer had seen, and its other bytes
follow from those. So the checker can judge a sample from its bytes. These are the violations:

- wrong byte: a prompt, turn, log-probability, reward, tag or chunk's version is not what was written.
- splice: a turn follows others than those that its writer had seen.
- never put: a sample is unknown, or was begun after the checkpoint that has since been restored.
- broken group: a share does not consist of whole groups in adjacent rows.
- wrong step: a rank skips a step, lacks one that another has, or repeats one that all have acknowledged. Or a repeat
  has other samples, or a step is short, with no rewind or death of the catalog to explain it.
- trained twice: a sample is in two shares, of one step or of two, and no restore came between.
- stale, from the future: a step's turn is more than `max_staleness` behind the model, or ahead of it.
- dropped yet trained: a sample was filtered or listed as dropped, and trained on too.
- unreported loss: a put returned, and the sample was neither trained on nor listed as dropped.
- needless loss: a sample was dropped as lost, as filtered when it was not, or for an unexpected reason.
- miscount: at the end, the engine's counts of acknowledged and dropped samples are not the checker's.
- hang: after a heal, some rank gets no sample that was begun since.
- leak: at the end, a task holds a sample or `pace` counts one.
"""
