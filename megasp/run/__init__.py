"""Works out a run from its flags in one process, before any process group exists.

job                   start here: `prepare_job` gives the `Job`
choices/              the flags that --model chooses
checks                refuses flags that cannot work together
data, sample_order    the datasets, and where a resumed run goes on in them
batch_sizes, length   the global batch over the run, and the run's length in steps and samples
memory_needs          what the devices must hold. `host_memory` checks the hosts
save_folder           checks --save before the first step
summary, record       describe the run, for the log and for `runs.jsonl`. `resolved` writes its run file
"""
