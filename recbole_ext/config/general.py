"""The settings that all tasks have, and RecBole's usual names for a model's sizes. Defaults are in `properties/`."""

from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from recbole_ext import registry
from recbole_ext.config.kinds import (
    Added,
    CountOrZero,
    Integer,
    Mark,
    Needs,
    Positive,
    Probability,
    Seed,
    Share,
    Size,
    Text,
    Unless,
    one_of,
)

COUNTING = tuple(entry.name for entry in registry.COUNTING_MODELS)
BY_GRADIENT = Unless("model", *COUNTING)


class RunSettings(TypedDict):
    """Every run has these, whatever its task."""

    model: Text
    dataset: Text
    seed: Seed
    device: Annotated[str, one_of("auto", "cpu", "cuda", "mps"), Mark.MACHINE, Mark.RESUME, Mark.EVALUATION]
    use_gpu: Annotated[bool, Mark.MACHINE]
    reproducibility: bool
    show_progress: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    tensorboard: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    checkpoint_dir: Annotated[Text, Mark.MACHINE]
    data_path: Annotated[Text | None, Mark.MACHINE]
    offline: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    ignore_unknown_keys: Annotated[bool, Mark.MACHINE, Mark.RESUME, Added(2, False)]
    learning_rate: Annotated[Positive, Mark.TRAINING, Mark.GRADIENT]
    eval_step: Annotated[CountOrZero, Mark.PROTOCOL]
    stopping_step: Annotated[CountOrZero, Mark.RESUME, Needs("eval_step"), BY_GRADIENT]
    eval_seed: Annotated[Seed, Mark.EVALUATION]
    metric_decimal_place: Annotated[Integer, Field(ge=1, le=15), Mark.EVALUATION, Mark.PROTOCOL]


class UsualModelSettings(TypedDict):
    """These mean the same in every model. A model has only those that its property file or its `defaults` name."""

    hidden_size: Size
    embedding_size: Size
    inner_size: Size
    n_layers: Annotated[Size, Mark.DEPTH]
    num_layers: Annotated[Size, Mark.DEPTH]
    n_heads: Size
    dropout_prob: Probability
    hidden_dropout_prob: Probability
    attn_dropout_prob: Probability
    hidden_act: Annotated[str, one_of("gelu", "relu", "swish", "tanh", "sigmoid")]
    layer_norm_eps: Positive
    initializer_range: Positive
    loss_type: Annotated[str, one_of("CE", "BPR")]
    mask_ratio: Annotated[Share, Field(gt=0)]
    ft_ratio: Share
