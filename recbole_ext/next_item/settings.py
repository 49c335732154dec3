"""The settings of the next-item task. Those of a single model are declared beside its class."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from recbole_ext.config import kinds
from recbole_ext.config.general import UsualModelSettings
from recbole_ext.config.kinds import Added, Count, Mark, NonNegative, Positive, Probability, Share, Size, Text, one_of
from recbole_ext.data.settings import LogSettings, log_conflicts

RANK_METRICS = ("Recall", "MRR", "NDCG", "Hit", "Precision", "MAP", "GAUC")
# These need each case's top-k list, not only its target's rank.
LIST_METRICS = ("ItemCoverage", "AveragePopularity", "ShannonEntropy", "GiniIndex", "TailPercentage")
METRICS = RANK_METRICS + LIST_METRICS
MAX_K = 10_000


def _valid_metric(value: str) -> str:
    name, _, k = value.lower().partition("@")
    known = name in [metric.lower() for metric in METRICS]
    if not known or (k != "" if name == "gauc" else not (k.isdecimal() and 0 < int(k) <= MAX_K)):
        raise ValueError(f"should be a metric and a cut-off such as NDCG@10; the metrics are {', '.join(METRICS)}")
    return value if name == "gauc" else f"{value.partition('@')[0]}@{int(k)}"


@with_config(ConfigDict(extra="forbid"))
class _Clipping(TypedDict):
    max_norm: Positive | None
    norm_type: Annotated[float, AfterValidator(abs)]


class TextSettings(TypedDict):
    """Where the items' text vectors come from."""

    text_fields: kinds.Texts
    text_encoder: Annotated[Text, Mark.PATH]
    text_vectors: Annotated[Text | None, Mark.PATH]
    text_components: Annotated[Count | None, Mark.TRAINING]
    shuffle_text: Annotated[bool, Mark.CONTROL]


class NextItemSettings(LogSettings, TextSettings, UsualModelSettings):
    """A model has the keys of overall.yaml, and those others that its property files name."""

    randomise_times: Annotated[bool, Mark.CONTROL]
    time_scale: Annotated[Positive | None, Mark.CONTROL]
    permute_domains: Annotated[bool, Mark.CONTROL]
    corrupt_domains: Annotated[Share, Mark.CONTROL]
    single_domain: Annotated[Text | None, Mark.CONTROL]
    holdout_items: Annotated[Probability, Mark.CONTROL]
    EVENT_FIELD: Annotated[Text, Added(2, "event")]
    target_events: Annotated[kinds.Texts | None, Mark.CONTROL, Added(2, None)]
    # Training
    epochs: Annotated[Count, Mark.RESUME]
    train_batch_size: Annotated[Size, Mark.TRAINING]
    train_mode: Annotated[str, one_of("auto", "one_pass", "prefix")]
    shuffle: bool
    learner: Annotated[str, one_of("adam", "adamw", "sgd", "adagrad", "rmsprop"), Mark.TRAINING]
    weight_decay: Annotated[NonNegative, Mark.TRAINING]
    weight_average: Annotated[Probability, Mark.TRAINING]
    clip_grad_norm: _Clipping
    precision: Annotated[str, one_of("float32", "bf16")]
    refit: Annotated[bool, Mark.RESUME]
    # Evaluation
    mask_seen: Annotated[bool, Mark.EVALUATION]
    candidates: Annotated[str, one_of("domain", "all"), Mark.EVALUATION]
    sampler: Annotated[str, one_of("distinct", "recbole"), Mark.EVALUATION]
    metrics: Annotated[list[Annotated[str, one_of(*METRICS)]], kinds.ONE_OR_MORE, Mark.EVALUATION]
    topk: Annotated[list[Annotated[Count, Field(le=MAX_K)]], kinds.ONE_OR_MORE, Mark.EVALUATION]
    valid_metric: Annotated[str, AfterValidator(_valid_metric), Mark.PROTOCOL]
    tail_ratio: Annotated[Positive, Mark.EVALUATION]
    eval_batch_size: Annotated[Count, Mark.EVALUATION]
    # Of every PackedRecommender
    preset: Annotated[Annotated[str, one_of("tuned", "best")] | None, Mark.PROTOCOL]
    softmax_samples: Annotated[Any, kinds.word_or(Count, "a count", "auto", "full")]
    embedding_noise: Annotated[NonNegative, Mark.CONTROL, Mark.EVALUATION]
    use_events: Annotated[bool, Added(2, False)]
    use_text: bool
    text_scale: Positive
    text_learning_rate: Positive | None
    id_dropout: Probability
    # Of every model with a Mamba block
    d_state: Size
    d_conv: Size
    expand: Size
    mamba_init: Annotated[str, one_of("recbole", "package")]


def check(settings: NextItemSettings) -> Iterator[str]:
    """Also adds the metric that selects the checkpoint to `metrics` and `topk`, so that it is always computed."""
    yield from log_conflicts(settings)
    width, heads = settings.get("hidden_size"), settings.get("n_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads and width % heads:
        yield f"hidden_size {width} is not a multiple of n_heads {heads}"
    name, _, k = settings["valid_metric"].lower().partition("@")
    settings["metrics"] = list(dict.fromkeys(settings["metrics"] + [one for one in METRICS if one.lower() == name]))
    settings["topk"] = sorted({*settings["topk"], *([int(k)] if k else [])})
