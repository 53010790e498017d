"""The libraries that reach the world from native code, or keep count of what they send."""

from __future__ import annotations

from typing import Any

from compile_magic.barrier.attempt import GO_ON, Attempt, leaving_out, refusing
from compile_magic.barrier.files import loading, saving
from compile_magic.barrier.left_out import Effect
from compile_magic.barrier.stand_ins import Rule

_TRACKED = leaving_out(Effect.TRACKER)
_SUMMARIES = " ".join(
    f"add_{kind}"
    for kind in (
        *("audio", "custom_scalars", "embedding", "figure", "graph", "histogram", "histogram_raw"),
        *("hparams", "image", "image_with_boxes", "images", "mesh", "pr_curve", "pr_curve_raw"),
        *("scalar", "scalars", "tensor", "text", "video"),
    )
)
_TENSORBOARDS = (
    "torch.utils.tensorboard.writer:SummaryWriter",
    "tensorboardX.writer:SummaryWriter",
)
_OF_A_GROUP = "create_dataset create_group copy move __setitem__ __delitem__"
_OF_WANDB = "log save alert log_artifact log_model watch finish"
_OF_MLFLOW = " ".join(
    f"log_{kind}"
    for kind in (
        "artifact",
        "artifacts",
        "batch",
        "dict",
        "figure",
        "image",
        "metric",
        "metrics",
        "param",
        "params",
        "text",
    )
)


def _summary(attempt: Attempt, writer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Leave out a TensorBoard call, but wait for scalars on the device, as the writer would."""
    attempt.leave_out(Effect.TRACKER)
    for value in (*args, *kwargs.values()):
        if getattr(value, "ndim", None) == 0:
            value.item()


def _no_writer(attempt: Attempt, writer: Any) -> None:
    """Give no file and no thread to a TensorBoard writer that a repeat makes."""


def _h5_file(attempt: Attempt, file: Any, name: Any, mode: str = "r", *_: Any, **__: Any) -> Any:
    return GO_ON if mode == "r" else attempt.refuse(Effect.FILE)


def _dbm_file(attempt: Attempt, name: Any, mode: str = "r", *_: Any) -> Any:
    return _h5_file(attempt, None, name, mode)


def _new_handler(attempt: Attempt, logger: Any, handler: Any) -> None:
    """Skip adding or removing a log handler: a new one would go on logging to a scratch file."""


SAVERS = (
    Rule("torch.serialization", "save", saving(1)),
    Rule("torch.jit._script:RecursiveScriptModule", "save", saving(1)),
    Rule("torch.profiler.profiler:_KinetoProfile", "export_chrome_trace", leaving_out(Effect.FILE)),
    Rule("torchvision.io.image", "write_file", saving(0)),
    Rule("safetensors", "serialize_file", saving(1)),
    Rule("tokenizers:Tokenizer", "save", saving(1)),
)
RULES = (
    *SAVERS,
    Rule("torch.serialization", "load", loading(0)),
    Rule("torchvision.io.image", "read_file", loading(0)),
    Rule("safetensors.torch", "load_file", loading(0)),
    Rule("safetensors", "safe_open", loading(0)),
    Rule("torch.export", "save", leaving_out(Effect.FILE)),
    Rule("torch.onnx", "export", leaving_out(Effect.FILE)),
    Rule("torch.distributed.checkpoint.state_dict_saver", "save", leaving_out(Effect.FILE)),
    Rule("cv2", "imwrite", leaving_out(Effect.FILE, True)),
    Rule("cv2:VideoWriter", "write release", leaving_out(Effect.FILE)),
    Rule("cv2", "VideoWriter", refusing(Effect.FILE)),
    Rule("pyarrow.parquet.core", "write_table", leaving_out(Effect.FILE)),
    Rule("h5py:File", "__init__", _h5_file),
    Rule("h5py:File", "flush", leaving_out(Effect.FILE)),
    Rule("h5py:Dataset", "__setitem__ resize write_direct", leaving_out(Effect.FILE)),
    Rule("h5py:AttributeManager", "create modify __delitem__", leaving_out(Effect.FILE)),
    Rule("h5py:Group", _OF_A_GROUP, refusing(Effect.FILE)),
    *(Rule(owner, "open", _dbm_file) for owner in ("dbm.gnu", "dbm.ndbm")),
    Rule("zmq.sugar.socket:Socket", "send", leaving_out(Effect.REQUEST)),
    Rule("zmq.sugar.socket:Socket", "recv", refusing(Effect.REQUEST)),
    Rule("grpc._channel:_UnaryUnaryMultiCallable", "__call__ future", refusing(Effect.REQUEST)),
    Rule("psycopg2.extensions:cursor", "execute executemany", refusing(Effect.ROW)),
    Rule("psycopg:Cursor", "execute executemany", refusing(Effect.ROW)),
    *(Rule(kind, f"{_SUMMARIES} flush close", _summary) for kind in _TENSORBOARDS),
    *(Rule(kind, "_get_file_writer", _no_writer) for kind in _TENSORBOARDS),
    *(Rule(owner, _OF_WANDB, _TRACKED) for owner in ("wandb", "wandb.sdk.wandb_run:Run")),
    *(Rule(owner, _OF_MLFLOW, _TRACKED) for owner in ("mlflow", "mlflow:MlflowClient")),
    Rule("wandb", "init", refusing(Effect.TRACKER)),
    Rule("mlflow", "start_run", refusing(Effect.TRACKER)),
    Rule("logging:Logger", "addHandler removeHandler", _new_handler),
)
