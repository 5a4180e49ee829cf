"""Process groups, tensor-parallel layers, the loss and resharding, for the engine and for models of your own.

The public API is `__all__`, described in docs/mpu.md. The modules are:

- `parallel_state`: Megatron-style set-up and getters, for library users.
- `context`: `ParallelContext`, the device and groups that the engine passes down instead.
- `group`: `Group`, the collectives and point-to-point transfers, for shards of any size.
- `layers`: the parallel linears and embedding. `autograd` and `weight_gradients` hold their backward passes.
- `cross_entropy` and `output_head`: the vocabulary-parallel loss, alone and fused with the output layer.
- `resharding`: moves a tensor from one sharding to another.
- `overlap` and `wait_timer`: when to overlap communication with compute, and how long a rank waits for it.
- `store_exchange`, `tree` and `failure_channel`: control messages at start-up, during the run and on failure.
"""

from megasp.mpu.cross_entropy import vocab_parallel_cross_entropy
from megasp.mpu.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from megasp.mpu.parallel_state import (
    destroy_model_parallel,
    get_context_parallel_group,
    get_context_parallel_rank,
    get_context_parallel_world_size,
    get_data_parallel_group,
    get_data_parallel_rank,
    get_data_parallel_world_size,
    get_pipeline_model_parallel_group,
    get_pipeline_model_parallel_rank,
    get_pipeline_model_parallel_world_size,
    get_sequence_parallel_group,
    get_sequence_parallel_rank,
    get_sequence_parallel_world_size,
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from megasp.mpu.resharding import reshard

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "destroy_model_parallel",
    "get_context_parallel_group",
    "get_context_parallel_rank",
    "get_context_parallel_world_size",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_world_size",
    "get_pipeline_model_parallel_group",
    "get_pipeline_model_parallel_rank",
    "get_pipeline_model_parallel_world_size",
    "get_sequence_parallel_group",
    "get_sequence_parallel_rank",
    "get_sequence_parallel_world_size",
    "get_tensor_model_parallel_group",
    "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_world_size",
    "initialize_model_parallel",
    "model_parallel_is_initialized",
    "reshard",
    "vocab_parallel_cross_entropy",
]
