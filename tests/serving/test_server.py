import asyncio
import shutil
import socket
from pathlib import Path

import uvicorn

import recbole_ext
from recbole_ext.serving.http import server, standing_rules
from recbole_ext.serving.http.messages import MAX_BODY
from recbole_ext.serving.http.server import build_app
from tests.next_item.shop import train_shop
from tests.serving.servers import app_of, items, post, service_of, together
from tests.support import ROOT, SMALL, Recorder, refused, write_sequences

STORED = ROOT / "tests" / "stored" / "format-1"


def test_lists_rules_and_fallbacks():
    app = app_of(train_shop())
    assert post(app, user=8, k=1).json() == {
        "run": recbole_ext.load("run").name,
        "items": [{"item": "a", "title": "Apple", "score": 7.0}],
        "unknown": [],
        "fallback": False,
    }
    answer = post(app, history=["a", "zz"], exclude=["b", "yy"], where="tags=fruit")
    assert items(answer) == "cd" and answer.json()["unknown"] == ["zz", "yy"]
    assert "true of no item" in post(app, user=8, where="tags=fruits").json()["warnings"][0]
    assert items(post(app, history=["a"], keep_seen=True, only=["a", "c"])) == "ac"
    for body in ({"user": "nobody"}, {"history": []}, {"history": ["zz"]}):
        answer = post(app, k=2, **body)
        assert items(answer) == "ed" and answer.json()["fallback"]
    health, schema, page = together(
        app, "", [{"method": "GET", "url": x} for x in ("/health", "/openapi.json", "/docs")]
    )
    assert health.json()["status"] == "ok" and page.status_code == 200
    assert "no authentication" in schema.json()["info"]["description"] and "/recommend" in schema.json()["paths"]


def test_bad_requests_get_one_message():
    app, typed = app_of(train_shop()), {"Content-Type": "application/json"}

    async def endless():
        while True:
            yield b" " * 2**20

    bodies = [{}, {"user": "8", "k": 0}, {"user": "8", "k": 1001}, {"user": "8", "kk": 1}]
    bodies += [{"history": ["a"] * 10_001}, {"history": "a b"}, {"user": "8", "times": [1]}, {"user": True}]
    invalid = [{"json": body} for body in bodies] + [
        {"content": '{"user": "8"}', "headers": {"Content-Type": "text/plain"}}
    ]
    raw = ["{", '{"history": ["a"], "times": [NaN]}', '{"user": "\\ud800"}', '{"user": "8", "\\ud800": 1}']
    invalid += [{"content": text, "headers": typed} for text in raw]
    refused_requests = [{"json": {"user": "8"} | more} for more in ({"where": "x"}, {"where": "x=1"}, {"domain": "x"})]
    large = [{"content": content, "headers": typed} for content in (b" " * (MAX_BODY + 1), endless())]
    for requests, status in ((invalid, 422), (refused_requests, 400), (large, 413)):
        for answer in together(app, "/recommend", requests):
            assert answer.status_code == status and 0 < len(answer.json()["detail"]) < 300


def test_a_stalled_body_is_refused(monkeypatch):
    monkeypatch.setattr(server, "MAX_SECONDS", 0)

    async def stalled():
        yield b"{"
        await asyncio.Event().wait()

    [answer] = together(app_of(train_shop()), "/recommend", [{"content": stalled()}])
    assert answer.status_code == 408


def test_tied_items_do_not_depend_on_other_requests():
    write_sequences("ties", [range(1, 200)])
    recbole_ext.train("RecentPop", "ties", "run")
    app, bodies = app_of("run"), [{"history": ["i1"], "k": k} for k in (2, 20, 150)]
    at_once = together(app, "/recommend", [{"json": body} for body in bodies])
    assert list(map(items, at_once)) == [items(post(app, **body)) for body in bodies]


def test_requests_are_scored_together_and_fail_alone(cycle, monkeypatch):
    recbole_ext.train("HSTU", cycle, "run", {"epochs": 1, "hidden_size": SMALL["hidden_size"]})
    opened, sizes = (service := service_of("run")).current.opened, []
    app, answer = build_app(service), opened.answer
    monkeypatch.setattr(opened, "answer", lambda queries: sizes.append(len(queries)) or answer(queries))
    bodies = [{"user": f"u{n}", "k": n + 1, "keep_seen": n % 2 == 0, "exclude": [f"i{n + 1}"]} for n in range(6)]
    bodies += [{"history": ["i1", "i2"], "times": [1, 5]}, {"user": "nobody"}]
    at_once = together(app, "/recommend", [{"json": body} for body in bodies])
    assert max(sizes) > 1
    assert list(map(items, at_once)) == [items(post(app, **body)) for body in bodies]
    without_times = together(app, "/recommend", [{"json": body} for body in (bodies[0], {"history": ["i1"]})])
    assert [one.status_code for one in without_times] == [200, 400]


def test_standing_rules_follow_their_files(monkeypatch):
    monkeypatch.setattr(standing_rules, "_CHECK_EVERY", 0)
    (stock := Path("stock.csv")).write_text("item,left\na,0\nb,2\nc,1\n")
    app = app_of(train_shop(), progress := Recorder(), item_file=stock, where=("left>0",))
    assert (items(post(app, user=8)), items(post(app, user=8, where="left>1", only=["a", "b", "c"]))) == ("bc", "b")
    stock.write_text("item,left\na,10\nb,0\nc,1\n")
    assert items(post(app, user=8)) == "ac"
    stock.write_text("item,other\na,1\n")
    assert (
        items(post(app, user=8, where="left>1")) == "a" and "earlier rules of that file stay" in progress.warnings[-1]
    )


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in refused("bad_output", "serve", train_shop(), "--port", taken.getsockname()[1])


def test_a_click_run_predicts_and_lists():
    opened = recbole_ext.load(STORED / "MRFF")
    app, (user, other), (item, *_) = app_of(STORED / "MRFF"), opened.users[:2], opened.items
    answer = post(app, "/predict", users=[user, "nobody", other], items=[item] * 3).json()
    first, third = opened.predict([user, other], [item, item])
    assert answer == {"probabilities": [first, None, third], "unknown": ["nobody"], "run": opened.name}
    assert post(app, "/predict", users=user, items=["zz"]).json() == answer | {
        "probabilities": [None],
        "unknown": ["zz"],
    }
    assert post(app, "/predict", users=[user, other], items=[item]).status_code == 400
    assert [post(app, user=name).json()["fallback"] for name in (user, "nobody")] == [False, True]


def test_a_sensing_run_predicts():
    opened, app = recbole_ext.load(STORED / "FedAli"), app_of(STORED / "FedAli")
    samples = opened._trained.x[:3]
    for client in (None, opened.clients[0]):
        answer = post(app, "/predict", samples=samples.tolist(), client=client).json()
        assert answer["predictions"] == [one._asdict() for one in opened.predict(samples, client)]
    for wrong in ([[1]], [[1], [[1]]], [["a"]], [[None]], [[{}]]):
        assert post(app, "/predict", samples=wrong).status_code == 400
    assert "recx predict" in refused("unsupported", "similar", STORED / "FedAli", "--item", 1)


def test_each_file_of_rules_is_read_again_by_itself(monkeypatch):
    monkeypatch.setattr(standing_rules, "_CHECK_EVERY", 0)
    (blocked := Path("blocked.txt")).write_text("d\n")
    (stock := Path("stock.csv")).write_text("item_id,price\na,1\nb,1\nc,9\nd,1\n")
    app = app_of(train_shop(), progress := Recorder(), exclude=blocked, item_file=stock, where=("price<5",))
    stock.write_text('item_id,price\na,"1')
    blocked.write_text("d\na\n")
    assert items(post(app, user=8)) == "b" and "stock.csv" in progress.warnings[-1]
    for page in ("<html><body>502 Bad Gateway</body></html>", "upstream timed out"):
        blocked.write_text(page)
        assert items(post(app, user=8)) == "b" and "blocked.txt" in progress.warnings[-1]
    blocked.write_text("")
    assert items(post(app, user=8)) == "abd"


def test_a_server_needs_its_run_folder_only_to_start():
    app = app_of(train_shop())
    shutil.rmtree("run")
    assert items(post(app, user=8, where="in_stock=true")) == "acd" and items(post(app, user="new", k=1)) == "e"
    run = recbole_ext.load(shutil.copytree(ROOT / "tests" / "stored" / "format-1-55f45b3" / "FedAli", "run"))
    app = app_of("run")
    shutil.rmtree("run")
    for client in run.clients:
        assert post(app, "/predict", samples=run._trained.x[:1].tolist(), client=client).status_code == 200


def test_click_predictions_find_an_id_by_its_float():
    app = app_of(STORED / "MRFF")
    [item] = recbole_ext.load(STORED / "MRFF").items[:1]
    found = post(app, "/predict", users=["0", "0.0", 0.0], items=[item] * 3).json()
    assert found["unknown"] == [] and len(set(found["probabilities"])) == 1


def test_headers_that_stall_get_an_answer(monkeypatch):
    monkeypatch.setattr(server, "MAX_SECONDS", 0.05)

    async def ask():
        config = uvicorn.Config(app_of(train_shop()), http=server._Timely, lifespan="off", log_level="error")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task((own := uvicorn.Server(config)).serve([listener]))
            answers = []
            for ending in (b"", b"\r\nConnection: close\r\n\r\n"):
                reader, writer = await asyncio.open_connection(*listener.getsockname())
                writer.write(b"GET /health HTTP/1.1\r\nHost: test" + ending)
                answers.append(await asyncio.wait_for(reader.readline(), 30))
                writer.close()
            own.should_exit = True
            await serving
        return answers

    assert [line.split()[1] for line in asyncio.run(ask())] == [b"408", b"200"]
