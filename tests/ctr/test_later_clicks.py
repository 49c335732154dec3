import numpy as np
import pytest

import recbole_ext
from tests.ctr.support import TINY
from tests.daily_logs import days, write_log
from tests.support import Recorder, refused


@pytest.mark.slow
def test_later_clicks_are_scored_as_predict_answers():
    recbole_ext.train("MRFF", write_log("old", days(0, 20)), "run", TINY | {"tensorboard": False})
    run = recbole_ext.load("run", progress=(progress := Recorder()))
    users, items = ({row[column] for row in days(0, 20)} for column in (0, 1))
    unknown = [row for row in days(20) if row[0] not in users or row[1] not in items]
    next_of = {row[0]: row for row in days(20) if row not in unknown}
    probabilities = np.array(run.predict(list(next_of), [row[1] for row in next_of.values()]))
    clicked = np.array([row[4] for row in next_of.values()]) == 1
    report = run.evaluate(on=write_log("whole", [*unknown, *next_of.values(), *days(0, 20)]))
    losses = -np.log(np.where(clicked, probabilities, 1 - probabilities))
    assert report["test"]["logloss"] == pytest.approx(losses.mean(), abs=1e-5)
    assert (report["counts"]["test_cases"], report["counts"]["left_out"]) == (len(next_of), len(unknown))
    assert "are not scored" in progress.warnings[-1]
    assert "is a federated run" in refused("unsupported", "train", "--from", "run", "--dataset", "whole")
