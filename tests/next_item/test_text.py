import sys
from pathlib import Path

import numpy as np
import pytest

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.loading import load_dataset
from tests.support import (
    SMALL,
    assignments,
    recx,
    recx_json,
    refused,
    sequences_of,
    settings_for,
    write_file,
    write_sequences,
)

COLOURS = ["red", "green", "blue", "black"]
EMBED = ["embed", "--dataset", "shop", "--encoder", "encoder"]


def save_encoder(words):
    """A real sentence-transformers model that only counts words, so that no download is needed."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import BoW

    SentenceTransformer(modules=[BoW(words)], device="cpu").save("encoder", create_model_card=False)


def describe(titles):
    write_file(
        "shop", "item_id:token\ttitle:token\n" + "".join(f"i{i}\t{title}\n" for i, title in titles.items()), "item"
    )


@pytest.fixture
def shop():
    """Each user keeps to items of one colour. Item 39 has no text."""
    generator = np.random.default_rng(0)
    write_sequences("shop", [4 * generator.permutation(10)[:6] + user % 4 for user in range(120)])
    describe({item: f"{COLOURS[item % 4]} thing {item}" for item in range(39)})
    save_encoder([*COLOURS, "thing"])


def encoded(*command):
    return int(recx(*command).stderr.partition("Encoded ")[2].split()[0])


@pytest.mark.slow
def test_the_cache_follows_the_content_of_text_and_encoder(shop):
    assert [encoded(*EMBED), encoded(*EMBED)] == [39, 0]
    describe({0: "blue", 1: "green thing 1"})
    assert encoded(*EMBED) == 1
    save_encoder(COLOURS)
    assert encoded(*EMBED) == 2
    assert recx_json(*EMBED)["coverage"] == 0.05


@pytest.mark.slow
def test_vectors_follow_original_ids_and_can_be_saved_and_brought_back(shop):
    recx(*EMBED, "--output", "vectors.npz")
    encoder, own = (
        load_dataset(settings_for("shop", use_text=True, text_components=None, **source))
        for source in ({"text_encoder": "encoder"}, {"text_vectors": "vectors.npz"})
    )
    assert np.array_equal(encoder.text, own.text)
    rows = dict(zip(own.item_tokens, own.text, strict=True))
    assert rows["i6"] == pytest.approx(np.array([0, 0, 1, 0, 1]) / 2**0.5)
    assert not rows[""].any() and not rows["i39"].any()


def test_vectors_from_an_atomic_file_and_their_shuffle(shop):
    lines = "".join(f"i{item}\t{item} 1\n" for item in range(40))
    path = write_file("shop", "iid:token\temb:float_seq\n" + lines, "emb")
    plain, shuffled = (
        load_dataset(settings_for("shop", use_text=True, text_vectors=str(path), shuffle_text=flag)).text
        for flag in (False, True)
    )
    assert not np.array_equal(plain, shuffled) and sorted(plain.tolist()) == sorted(shuffled.tolist())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": ["x"], "vectors": [[1.0]]}, "No id in"),
        ({"ids": ["i1"], "vectors": [[np.nan]]}, "finite"),
        ({"ids": ["i1", "i1"], "vectors": [[1.0], [2.0]]}, "no id twice"),
        ({"ids": np.array(["i1"], dtype=object), "vectors": [[1.0]]}, "not objects"),
        ({"vectors": [[1.0]]}, "`ids`"),
    ],
)
def test_bad_matrices(cycle, arrays, message):
    np.savez("v.npz", **arrays)
    assert message in recx("embed", "--dataset", cycle, "--set", "text_vectors=v.npz", status=2).stderr


def test_nothing_stands_in_silently_for_missing_text(shop, cycle, monkeypatch):
    def message(dataset, *options):
        return recx("train", "--model", "M2Rec", "--dataset", dataset, "--output", "run", *options, status=2).stderr

    assert "has no item text" in message(cycle) and "use_text=false" in message(cycle)
    assert "has the columns item_id, title" in message("shop", "--set", "text_fields=[name]")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "Cannot load the text encoder nobody/nothing" in message("shop", "--set", "text_encoder=nobody/nothing")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert "pip install 'recbole-ext[text]'" in message("shop", "--set", "text_encoder=encoder")
    assert not Path("run").exists()


@pytest.mark.slow
def test_minilm_from_the_hub(shop):
    from huggingface_hub import snapshot_download

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        snapshot_download(name, allow_patterns=["modules.json"], etag_timeout=10)
    except Exception as error:
        pytest.skip(f"needs {name} from the Hugging Face Hub: {type(error).__name__}")
    describe({0: "hair shampoo", 1: "conditioner for hair", 2: "cordless drill"})
    report = recx_json("embed", "--dataset", "shop", "--encoder", name, "--output", "v.npz")
    assert (report["width"], len(report["revision"])) == (384, 40)
    rows = dict(zip(*np.load("v.npz").values(), strict=True))
    assert rows["i0"] @ rows["i1"] > rows["i0"] @ rows["i2"] + 0.2


TRAINING = SMALL | {"use_text": True, "text_encoder": "encoder", "epochs": 8, "learning_rate": 0.01, "eval_step": 0}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["M2Rec", "STARRec", "BERT4Rec"])
def test_new_items_are_ranked_by_their_text(shop, model):
    result = recbole_ext.train(model, "shop", "run", TRAINING | {"epochs": 40 if model == "BERT4Rec" else 8})
    assert Path(result["text"]["encoder"]).name == "encoder"
    Path("new.csv").write_text("SKU;Name\ni0;known\n" + "".join(f"new-{c};{c} thing\n" for c in COLOURS))
    recommend = ["recommend", "run", "--new-items", "new.csv"]
    rows = recx_json(*recommend, "--only-new", "--user", "u0", "u1", "u2", "u3", "-k", 1)
    assert [(row["item"], row["title"]) for row in rows] == [(f"new-{c}", f"{c} thing") for c in COLOURS]
    assert len(recx_json(*recommend, "--history", "new-red", "-k", 99, "--mask-seen")) == 43
    assert recbole_ext.load("run", new_items="new.csv").evaluate()["test"] == result["test"]


def test_a_new_items_name_column_counts_as_the_runs_own(shop):
    path = Path("dataset_atomic/shop/shop.item")
    path.write_text(path.read_text().replace("title:", "name:"))
    recbole_ext.train("SASRec", "shop", "run", TRAINING | {"text_fields": ["name"], "epochs": 1})
    Path("new.csv").write_text("item_id,name\nnew,red thing\n")
    assert len(recx_json("recommend", "run", "--user", "u0", "--new-items", "new.csv", "--only-new")) == 1
    for name, text in {"old.csv": "item_id,name\n", "old.item": "item_id:token,name:token_seq\n"}.items():
        Path(name).write_text(text + "café,red café\n", encoding="cp1252")
        listed = recx_json("recommend", "run", "--user", "u0", "--new-items", name, "--only-new", "--encoding=cp1252")
        assert [row["item"] for row in listed] == ["café"]
    for nothing_new in ("item_id,name\n", "item_id,name\ni0,known\n"):
        Path("new.csv").write_text(nothing_new)
        command = "recommend", "run", "--user", "u0"
        assert recx_json(*command, "--new-items", "new.csv") == recx_json(*command)
        assert recx_json(*command, "--new-items", "new.csv", "--only-new") == []


def test_new_items_need_text_among_the_candidates(shop):
    recbole_ext.train("SASRec", "shop", "run", {"epochs": 1})
    assert "use_text=true" in refused("unsupported", "recommend", "run", "--all-users", "--new-items", "x.csv")
    assert "--new-items" in refused("bad_argument", "recommend", "run", "--all-users", "--only-new")


def test_held_out_items_never_train_and_text_finds_them(shop):
    data = load_dataset(settings_for("shop", holdout_items=0.25))
    assert (data.train_counts[1:] == 0).sum() == 10 and len(data.targets(Split.TEST)) >= 119
    recalls = [
        recbole_ext.train("Mamba4Rec", "shop", f"run{text}", TRAINING | {"holdout_items": 0.25, "use_text": text})
        for text in (False, True)
    ]
    without, with_ = (result["test_by_item_count"]["0"]["recall@10"] for result in recalls)
    assert without < 0.2 and with_ > 0.8 and recalls[1]["protocol"]["holdout_items"] == 0.25


def test_random_times_keep_order_and_span(cycle):
    plain, random = (load_dataset(settings_for(cycle, randomise_times=flag)) for flag in (False, True))
    assert sequences_of(plain) == sequences_of(random) and not np.allclose(plain.seconds, random.seconds)
    for user in range(1, plain.n_users):
        before, after = (data.seconds[data.events_of(user)] for data in (plain, random))
        assert before[0] <= after[0] and (np.diff(after) >= 0).all() and after[-1] <= before[-1]


def test_noise_is_repeatable_reported_and_harmful(cycle):
    clean = recbole_ext.train("GRU4Rec", cycle, "run", SMALL | {"epochs": 8, "learning_rate": 0.02})
    noisy = ["evaluate", "run", *assignments(embedding_noise=10)]
    assert recx_json(*noisy) == recx_json(*noisy)
    assert recx_json(*noisy)["test"]["ndcg@10"] < clean["test"]["ndcg@10"] - 0.2
    assert "embedding_noise 10" in recx(*noisy).stdout
