"""The help of `recx convert`: a list of the formats, or one format's options."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from recbole_ext.converters.request import FORMATS

SUMMARIES = {
    "table": "Your own events, with a user, an item and a time in each row.",
    "sequences": "A user, then that user's items, on each line.",
    "amazon": "Amazon reviews or ratings of 2014, 2018 or 2023, with their metadata.",
    "movielens": "A MovieLens release.",
    "kuairand": "KuaiRand's logs of short videos.",
    "kuaisar": "KuaiSAR's logs of search and recommendation.",
    "google-local": "Google Local reviews, with their metadata.",
    "sensors": "Your own sensor readings, with one time step in each row.",
    "hhar": "The Heterogeneity Human Activity Recognition recordings.",
    "realworld": "The RealWorld activity recordings.",
    "combined": "Several public sets of activity recordings as one.",
    "hapt": "The UCI recordings of activities and postural transitions.",
    "dsads": "The Daily and Sports Activities recordings.",
    "images": "Your own images, in one folder for each class.",
    "cifar10": "The CIFAR-10 images.",
    "cifar100": "The CIFAR-100 images.",
}
_CHOSEN = "recx.convert.format"


class FormatCommand(click.Command):
    """A command whose help depends on its argument `format`."""

    def __init__(self, *args: Any, accepted_by: Mapping[tuple[str, ...], Sequence[str]], **kwargs: Any) -> None:
        """`accepted_by` has the options that only some formats take."""
        super().__init__(*args, **kwargs)
        self._formats = {key: formats for keys, formats in accepted_by.items() for key in keys}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Click shows the help before it processes any argument.
        name = str(self.make_parser(ctx).parse_args(list(args))[0].get("format")).lower()
        ctx.meta[_CHOSEN] = name if name in FORMATS else None
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [ctx.meta.get(_CHOSEN) or "FORMAT", "[OPTIONS]", "SOURCE..."]

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if chosen := ctx.meta.get(_CHOSEN):
            formatter.write_paragraph()
            with formatter.indentation():
                formatter.write_text(f"{SUMMARIES[chosen]} A SOURCE is a file, a folder, or a zip or tar archive.")
            return
        super().format_help_text(ctx, formatter)
        with formatter.section("Formats (`recx convert FORMAT --help` shows a format's options)"):
            formatter.write_dl([(name, SUMMARIES[name]) for name in FORMATS])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        chosen = ctx.meta.get(_CHOSEN)
        options = [option for option in self.get_params(ctx) if isinstance(option, click.Option)]
        shown = [o for o in options if o.name not in self._formats or chosen in self._formats[o.name]]
        with formatter.section("Options" if chosen else "Options of every format"):
            formatter.write_dl([record for option in shown if (record := option.get_help_record(ctx))])
