"""Every move. To add one, put its technique in ``fast``, describe it here, and list it."""

from compile_magic.tune.moves.attention import ATTENTIONS, NO_MASKS
from compile_magic.tune.moves.autotuning import COORDINATE_DESCENT, MAX_AUTOTUNE
from compile_magic.tune.moves.extent import BLOCKS, DERIVATIVES, DYNAMIC, LOSS, SHARED_BLOCKS
from compile_magic.tune.moves.generation import GENERATION_MOVES
from compile_magic.tune.moves.launches import CPP_WRAPPER, CUDA_GRAPHS
from compile_magic.tune.moves.memory import CHUNKED_LOSS, MEMORY_BUDGETS
from compile_magic.tune.moves.optimizer import OPTIMIZERS
from compile_magic.tune.moves.padding import BUCKETS
from compile_magic.tune.moves.precision import HALF_WEIGHTS, PRECISIONS
from compile_magic.tune.moves.weights import (
    CHANNELS_LAST,
    CHANNELS_LAST_IN_TRAINING,
    FREEZING,
    PADDED_VOCABULARY,
    QUANTIZING,
)
from compile_magic.tune.moves.whole_graph import GRAPH_ALONE, WHOLE_GRAPH

MOVES = (
    *(CUDA_GRAPHS, FREEZING, CHANNELS_LAST, CPP_WRAPPER, COORDINATE_DESCENT, MAX_AUTOTUNE),
    *(BLOCKS, DYNAMIC, *GENERATION_MOVES, SHARED_BLOCKS, DERIVATIVES, LOSS, *OPTIMIZERS),
    *(*ATTENTIONS, NO_MASKS, BUCKETS, WHOLE_GRAPH, GRAPH_ALONE, CHANNELS_LAST_IN_TRAINING),
    *(*PRECISIONS, *HALF_WEIGHTS, *QUANTIZING, PADDED_VOCABULARY),
    *(CHUNKED_LOSS, *MEMORY_BUDGETS),
)
