"""The settings of the next-item task. Those of a single model are declared beside its class."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from recbole_ext import registry
from recbole_ext.config import kinds
from recbole_ext.config.kinds import (
    OR_AUTO,
    Count,
    CountOrZero,
    Mark,
    Needs,
    NonNegative,
    Positive,
    Probability,
    Share,
    Size,
    Text,
    Unless,
    one_of,
)
from recbole_ext.config.schema import UsualModelSettings
from recbole_ext.data.settings import Duration, LogSettings, log_conflicts

RANK_METRICS = ("Recall", "MRR", "NDCG", "Hit", "Precision", "MAP", "GAUC")
# These need each case's top-k list, not only its target's rank.
LIST_METRICS = ("ItemCoverage", "AveragePopularity", "ShannonEntropy", "GiniIndex", "TailPercentage")
METRICS = RANK_METRICS + LIST_METRICS
MAX_K = 10_000
COUNTING = tuple(entry.name for entry in registry.COUNTING_MODELS)
LEARNED = "learned"  # The value of `blend` for the learned one.
_BY_GRADIENT = Unless("model", *COUNTING)
_KNN, _EASE, _PCTM = (Needs(("model", "blend"), name) for name in ("ItemKNN", "EASE", "PCTM"))
_TIFU = Needs(("model", "blend"), "TIFUKNN")
_Cases = Annotated[Any, kinds.word_or(Count | None, "a count", "auto"), Mark.EVALUATION]
_TEXT, _MAMBA = Needs("use_text"), Needs("use_mamba")


def _valid_metric(value: str) -> str:
    name, _, k = value.lower().partition("@")
    known = name in [metric.lower() for metric in METRICS]
    if not known or (k != "" if name == "gauc" else not (k.isdecimal() and 0 < int(k) <= MAX_K)):
        raise ValueError(f"should be a metric and a cut-off such as NDCG@10; the metrics are {', '.join(METRICS)}")
    return value if name == "gauc" else f"{value.partition('@')[0]}@{int(k)}"


@with_config(ConfigDict(extra="forbid"))
class _Clipping(TypedDict):
    max_norm: Annotated[Positive | None, _BY_GRADIENT]
    norm_type: Annotated[float, AfterValidator(abs)]


class TextSettings(TypedDict):
    """Where the items' text vectors come from."""

    text_fields: Annotated[kinds.Texts, _TEXT, Unless("text_vectors")]
    text_encoder: Annotated[Text, Mark.PATH, _TEXT, Unless("text_vectors")]
    text_vectors: Annotated[Text | None, Mark.PATH, _TEXT]
    text_components: Annotated[Count | None, Mark.TRAINING, _TEXT]
    shuffle_text: Annotated[bool, Mark.CONTROL, _TEXT]


class CountingSettings(TypedDict):
    """Of the counting models. Every model has them, because any can be blended with one."""

    recent_days: Annotated[Positive, Mark.TRAINING]
    trend_half_life: Annotated[Any, kinds.word_or(Duration, "a duration such as 15m or 7d", "auto"), Mark.TRAINING]
    own_half_life: Annotated[Any, kinds.word_or(Positive | None, "a number of baskets", "auto"), Mark.TRAINING]
    tifu_neighbours: Annotated[Count, Mark.TRAINING, _TIFU]
    tifu_basket_decay: Annotated[Share, Mark.TRAINING, _TIFU]
    tifu_group_decay: Annotated[Share, Mark.TRAINING, _TIFU]
    tifu_groups: Annotated[Count, Mark.TRAINING, _TIFU]
    tifu_alpha: Annotated[Share, Mark.TRAINING, _TIFU]
    tifu_users: Annotated[Count, _TIFU]
    knn_neighbours: Annotated[Count, Mark.TRAINING, _KNN]
    knn_shrink: Annotated[NonNegative, Mark.TRAINING, _KNN]
    knn_decay: Annotated[Share, Mark.TRAINING, _KNN]
    ease_penalty: Annotated[Positive, Mark.TRAINING, _EASE]
    ease_decay: Annotated[Share, Mark.TRAINING, _EASE]
    ease_items: Annotated[Count, _EASE]
    pctm_window: Annotated[Count, Field(le=1000), Mark.TRAINING, _PCTM]
    pctm_distance: Annotated[str, one_of("sqrt", "inverse", "geometric"), Mark.TRAINING, _PCTM]
    pctm_prior: Annotated[Positive | None, Mark.TRAINING, _PCTM]
    pctm_decay: Annotated[Share, Mark.TRAINING, _PCTM]
    pctm_head: Annotated[Count | None, Mark.TRAINING, _PCTM]
    pctm_popularity: Annotated[kinds.Number, Mark.TRAINING, _PCTM]


class NextItemSettings(LogSettings, TextSettings, CountingSettings, UsualModelSettings):
    """A model has the keys of overall.yaml, and those others that its property files name."""

    benchmark: Annotated[bool, Mark.PROTOCOL]
    refresh: Annotated[Duration | None, OR_AUTO, Mark.PROTOCOL]
    randomise_times: Annotated[bool, Mark.CONTROL]
    time_scale: Annotated[Positive | None, Mark.CONTROL]
    unrelated_domain: Annotated[bool, Mark.CONTROL]
    permute_domains: Annotated[bool, Mark.CONTROL]
    corrupt_domains: Annotated[Share, Mark.CONTROL]
    single_domain: Annotated[Text | None, Mark.CONTROL]
    holdout_items: Annotated[Probability, Mark.CONTROL]
    EVENT_FIELD: Text
    target_events: Annotated[kinds.Texts | None, Mark.CONTROL]
    # Training
    epochs: Annotated[Count, OR_AUTO, Mark.RESUME, _BY_GRADIENT]
    stopping_step: Annotated[CountOrZero, Mark.RESUME, Needs("eval_step"), _BY_GRADIENT]
    train_batch_size: Annotated[Size, OR_AUTO, Mark.TRAINING, Mark.GRADIENT]
    checkpoint_steps: Annotated[Count, Mark.RESUME, Mark.MACHINE, Mark.GRADIENT]
    train_mode: Annotated[str, one_of("auto", "one_pass", "prefix"), Mark.GRADIENT]
    train_days: Annotated[Positive | None, OR_AUTO, Mark.TRAINING, Mark.GRADIENT]
    shuffle: Annotated[bool, Mark.GRADIENT]
    learner: Annotated[str, one_of("adam", "adamw", "sgd", "adagrad", "rmsprop"), Mark.TRAINING, Mark.GRADIENT]
    weight_decay: Annotated[NonNegative, Mark.TRAINING, Mark.GRADIENT]
    weight_average: Annotated[Probability, Mark.TRAINING, Mark.GRADIENT]
    clip_grad_norm: Annotated[_Clipping, kinds.Shorthand(("max_norm",))]
    precision: Annotated[str, one_of("float32", "bf16"), Mark.GRADIENT]
    weight_decay_epochs: Annotated[Positive | None, Mark.TRAINING, Mark.GRADIENT, Needs("learner", "adamw")]
    adam_beta2: Annotated[Probability, Mark.TRAINING, Mark.GRADIENT, Needs("learner", "adam", "adamw")]
    lr_schedule: Annotated[str, one_of("constant", "cosine"), Mark.TRAINING, Mark.GRADIENT]
    lr_warmup_epochs: Annotated[NonNegative, Mark.TRAINING, Mark.GRADIENT]
    lr_schedule_epochs: Annotated[Count | None, Mark.GRADIENT, Needs("lr_schedule", "cosine")]
    random_windows: Annotated[bool, Mark.TRAINING, Mark.GRADIENT]
    blend: Annotated[Annotated[str, one_of(LEARNED, *COUNTING)] | None, Mark.GRADIENT]
    blend_weight: Annotated[
        Any, kinds.word_or(NonNegative, "a number", "auto"), Mark.GRADIENT, Needs("blend", *COUNTING)
    ]
    blend_ridge_items: Annotated[Count | None, Mark.GRADIENT, Needs("blend", LEARNED)]
    warm_start_from: Annotated[Text | None, Mark.PATH, Mark.CONTROL, Mark.PROTOCOL, Mark.GRADIENT]
    warm_start_history: Annotated[bool, Mark.GRADIENT, Needs("warm_start_from")]
    warm_start_replay: Annotated[Share, Mark.TRAINING, Mark.GRADIENT, Needs("warm_start_from")]
    refit: Annotated[bool, Mark.RESUME]
    fit_validation: Annotated[bool, OR_AUTO, Mark.RESUME, Mark.CONTROL]
    # Evaluation
    mask_seen: Annotated[bool, OR_AUTO, Mark.EVALUATION]
    equal_scores: Annotated[str, one_of("as_listed", "against_target"), Mark.EVALUATION]
    valid_cases: _Cases
    test_cases: _Cases
    drop_cold_items: Annotated[bool, Mark.EVALUATION]
    drop_cold_users: Annotated[bool, Mark.EVALUATION]
    cases_per_user: Annotated[str, one_of("all", "first", "last"), Mark.EVALUATION]
    candidates: Annotated[str, one_of("domain", "all"), Mark.EVALUATION]
    sampler: Annotated[str, one_of("distinct", "recbole"), Mark.EVALUATION]
    metrics: Annotated[list[Annotated[str, one_of(*METRICS)]], kinds.ONE_OR_MORE, Mark.EVALUATION]
    topk: Annotated[list[Annotated[Count, Field(le=MAX_K)]], kinds.ONE_OR_MORE, Mark.EVALUATION]
    valid_metric: Annotated[str, AfterValidator(_valid_metric), Mark.PROTOCOL]
    tail_ratio: Annotated[Positive, Mark.EVALUATION]
    eval_batch_size: Annotated[Count, Mark.EVALUATION]
    # Of every PackedRecommender
    preset: Annotated[Annotated[str, one_of("auto", "quick", "tuned", "best")] | None, Mark.PROTOCOL]
    seen_offset: Annotated[bool, OR_AUTO, Unless("repeat_term", True)]
    repeat_term: Annotated[bool, OR_AUTO]
    trend_term: Annotated[bool, OR_AUTO]
    side_features: Annotated[kinds.Texts | None, OR_AUTO]
    cosine_temperature: Positive | None
    uniform_negatives: Annotated[Count | None, Mark.SIZE]
    softmax_samples: Annotated[
        Any,
        kinds.word_or(Count, "a count", "auto", "sampled", "full"),
        Unless("uniform_negatives"),
        Needs("loss_type", "CE"),
    ]
    embedding_noise: Annotated[NonNegative, Mark.CONTROL, Mark.EVALUATION]
    use_events: bool
    use_text: bool
    text_scale: Annotated[Positive, _TEXT, Needs("text_in_items")]
    text_learning_rate: Annotated[Positive | None, _TEXT]
    id_dropout: Annotated[Probability, _TEXT, Needs("text_in_items")]
    # Of every model with a Mamba block
    d_state: Annotated[Size, _MAMBA]
    d_conv: Annotated[Size, _MAMBA]
    expand: Annotated[Size, _MAMBA]
    scan_kernel: Annotated[
        str,
        one_of("auto", "fused-cpu", "mamba-ssm", "triton", "reference"),
        Mark.MACHINE,
        Mark.RESUME,
        Mark.EVALUATION,
    ]
    mamba_init: Annotated[str, one_of("recbole", "package"), _MAMBA]


def check(settings: NextItemSettings) -> Iterator[str]:
    """Also adds the metric that selects the checkpoint to `metrics` and `topk`."""
    yield from log_conflicts(settings)
    width, heads = settings.get("hidden_size"), settings.get("n_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads and width % heads:
        yield f"hidden_size {width} is not a multiple of n_heads {heads}"
    for key in ("seen_offset", "repeat_term", "trend_term") if settings.get("uniform_negatives") else ():
        if settings.get(key) is True:
            yield f"{key} needs the full or the shared sampled softmax. Set uniform_negatives to null"
    if settings.get("trend_term") is True and settings["loss_type"] != "CE":
        yield "trend_term needs loss_type CE"
    if settings["kernels"] == "reference" and settings.get("scan_kernel", "auto") not in ("auto", "reference"):
        yield f"scan_kernel {settings['scan_kernel']} is a kernel, and kernels is reference"
    if settings.get("unrelated_domain") and settings.get("use_text"):
        yield "the items of unrelated_domain have no text. Set use_text to false"
    name, _, k = settings["valid_metric"].lower().partition("@")
    settings["metrics"] = list(dict.fromkeys(settings["metrics"] + [one for one in METRICS if one.lower() == name]))
    settings["topk"] = sorted({*settings["topk"], *([int(k)] if k else [])})
