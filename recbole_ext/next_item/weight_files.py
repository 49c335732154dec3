"""A next-item run holds up to three models, each trained on more of its events than the one before."""

from pathlib import Path

from recbole_ext.data.dataset import Part
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.runs.folder import Run


def weight_files(run: Run, settings: NextItemSettings) -> dict[Part, Path]:
    """By the last part that each was trained on. The last of them is served. An unfinished run may lack some."""
    files = {Part.TRAIN: run.best_file}
    files |= {Part.VALID: run.with_valid_file} if settings["fit_validation"] else {}
    files |= {Part.TEST: run.refit_file} if settings["refit"] else {}
    return {part: path for part, path in files.items() if path.exists() or run.result_file.exists()}
