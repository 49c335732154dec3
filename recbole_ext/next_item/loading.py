"""From the settings to a next-item model's data: the log, the experimental controls, and item text."""

from recbole_ext.data.dataset import Dataset
from recbole_ext.data.domains import single_domain
from recbole_ext.data.loading import load_log, open_file
from recbole_ext.data.locate import locate
from recbole_ext.next_item.controls import apply_controls
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.text.vectors import with_text
from recbole_ext.progress import SILENT, Progress


def load_dataset(settings: NextItemSettings, progress: Progress = SILENT) -> Dataset:
    data = apply_controls(load_log(settings, progress), settings)
    if settings["single_domain"]:
        data = single_domain(data, settings["single_domain"])
    items = open_file(locate(settings, progress), "item", settings)
    return with_text(data, items, settings, progress) if "model" in settings and settings.get("use_text") else data
