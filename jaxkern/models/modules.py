"""Maps the modules of sentence-transformers onto a `Pooling`."""

import numpy as np

from jaxkern.block import Norm
from jaxkern.models.checkpoint import Checkpoint, Module
from jaxkern.models.config import Config
from jaxkern.models.files import read_config
from jaxkern.models.pooling import Normalize, Pooling, Projection
from jaxkern.models.weights import Weights

# Before `pooling_mode`, each had a flag. This is the order in which they are concatenated.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_VECTOR = "sentence_embedding"
_KINDS = ("Dense", "Normalize", "LayerNorm", "Dropout")


def _config(module: Module, needed: bool = True) -> Config:
    if needed and not (module.folder / "config.json").is_file():
        raise FileNotFoundError(f"{module.folder} has no config.json for its {module.kind} module")
    return read_config(module.folder / "config.json")


def _modes(config: Config) -> list[str]:
    flagged = [mode for mode, flag in _FLAGS.items() if config.flag(f"pooling_mode_{flag}", False)]
    modes = config.values.get("pooling_mode", flagged or "mean")
    return modes if isinstance(modes, list) else [modes]


def _stage(
    module: Module, width: int, output: str, dtype: np.dtype
) -> Projection | Normalize | Norm:
    config = _config(module, needed=module.kind == "Dense")
    config.require(module_input_name=_VECTOR, module_output_name=output, use_residual=False)
    if module.kind == "Normalize":
        return Normalize()
    weights = Weights(module.folder, dtype)
    if module.kind == "LayerNorm":
        return weights.norm(width, "norm")
    activation = config.torch_activation("activation_function", "Tanh")
    return weights.projection(width, "linear", activation, config.flag("bias", True))


def read_modules(
    checkpoint: Checkpoint, hidden: int, dtype: np.dtype, output: str = _VECTOR
) -> Pooling:
    """`output` is the name under which the last module must give its result."""
    for place, (kind, _) in enumerate(checkpoint.modules):
        allowed = (("Transformer",), ("Pooling",), _KINDS)[min(place, 2)]
        if kind not in allowed:
            raise ValueError(
                f"module {place} in modules.json is {kind!r}, and there jaxkern supports only "
                f"{', '.join(allowed)}"
            )
    if len(checkpoint.modules) < 2:
        raise ValueError("modules.json has no Pooling module")
    _, pooling, *others = (module for module in checkpoint.modules if module.kind != "Dropout")
    config = _config(pooling)
    modes, stages = _modes(config), []
    width = hidden * len(modes)
    for module in others:
        stage = _stage(module, width, output if module is others[-1] else _VECTOR, dtype)
        stages.append(stage)
        width = len(stage.weight) if isinstance(stage, Projection) else width
    pipeline = checkpoint.pipeline_config
    kept = pipeline.whole("truncate_dim", None) if "truncate_dim" in pipeline else None
    return Pooling(tuple(stages), tuple(modes), config.flag("include_prompt", True), kept)


def is_cross_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.pipeline_config.values.get("model_type") == "CrossEncoder"


def read_pooling(checkpoint: Checkpoint, hidden: int, dtype: np.dtype) -> Pooling:
    """For embeddings. Without modules for them, it is the mean."""
    if is_cross_encoder(checkpoint) or not (checkpoint.modules or checkpoint.module_traces):
        return Pooling()
    if not checkpoint.modules:
        raise FileNotFoundError(
            f"the checkpoint has {checkpoint.module_traces[0]} from sentence-transformers, but no "
            "modules.json to say how it pools"
        )
    return read_modules(checkpoint, hidden, dtype)
