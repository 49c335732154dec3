"""Downloads, from a server on the loopback interface only."""

import dataclasses
import gzip
import hashlib
import http.server
import io
import json
import shlex
import shutil
import ssl
import subprocess
import tarfile
import threading
import zipfile
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from recbole_ext.convert.request import FORMATS
from recbole_ext.data import catalogue, download
from recbole_ext.errors import DownloadFailed
from recbole_ext.io import folders
from recbole_ext.progress import SILENT
from tests.convert.sensing_files import hhar_files
from tests.io.workbook_files import workbook
from tests.support import cycles, recx, recx_json, refused

REVIEWS = [
    {"reviewerID": f"u{user}", "asin": f"i{item}", "overall": 5, "unixReviewTime": 1_400_000_000 + time}
    for user, items in enumerate(cycles())
    for time, item in enumerate(items)
]
BEAUTY = {
    "reviews_Beauty_5.json.gz": gzip.compress("\n".join(map(json.dumps, REVIEWS)).encode()),
    "meta_Beauty.json.gz": gzip.compress(b"{'asin': 'i1', 'title': 'Soap'}"),
}
SHOW = ["data", "show", "amazon-beauty"]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        if self.server.busy:
            self.server.busy -= 1
            self.send_response(429)
            self.send_header("Retry-After", "61")
            self.end_headers()
            return
        self.server.requests.append(name)
        if name not in self.server.files:
            self.send_error(404)
            return
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.resumes else 0
        content = self.server.files[name][start:]
        self.server.starts.append(start)
        self.server.agent = self.headers["User-Agent"]
        size = len(self.server.files[name])
        self.send_response(416 if start >= size else 206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}" if content else f"bytes */{size}")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        cut = self.server.cuts.get(name, 0) > self.server.requests.count(name) - 1
        self.wfile.write(content[: 5 if cut else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as local:
        local.files, local.requests, local.cuts, local.starts, local.resumes = dict(BEAUTY), [], {}, [], True
        local.busy = 0
        monkeypatch.setattr(download, "_WAIT", lambda _: 0)
        threading.Thread(target=local.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("RECX_MIRROR", f"http://127.0.0.1:{local.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("RECX_OFFLINE", "0")
        yield local
        local.shutdown()


def change_entry(monkeypatch, name, **changes):
    entries = catalogue.entries()
    monkeypatch.setattr(catalogue, "entries", lambda: entries | {name: dataclasses.replace(entries[name], **changes)})


@pytest.fixture
def small_beauty(monkeypatch):
    change_entry(monkeypatch, "amazon-beauty", counts={"users": 60, "items": 20, "interactions": len(REVIEWS)})


def files():
    return sorted(path.name for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock")


def test_train_downloads_converts_checks_and_trains_once(server, small_beauty):
    result = recx("train", "--model", "STARRec", "--dataset", "amazon-beauty", "--set", "epochs=1", "--json")
    assert json.loads(result.stdout)["counts"]["users"] == 60 and "McAuley" in result.stderr
    assert recx_json(*SHOW)["text"]["coverage"] == 0.05
    assert server.requests == list(BEAUTY) and not set(BEAUTY) & set(files())


@pytest.mark.parametrize(("resumes", "starts"), [(True, [0, 0, 5, 10]), (False, [0, 0, 0, 0])])
def test_a_download_that_is_cut_twice_finishes(server, small_beauty, resumes, starts):
    server.cuts, server.resumes = {"meta_Beauty.json.gz": 2}, resumes
    assert recx_json(*SHOW)["text"]["coverage"] == 0.05
    assert server.starts == starts and server.agent.startswith("recx/")


def test_a_download_goes_on_as_long_as_it_gets_further_and_waits_as_it_is_asked(server, small_beauty, monkeypatch):
    monkeypatch.setattr(download.tenacity.nap.time, "sleep", (waits := []).append)
    server.cuts, server.busy = {"meta_Beauty.json.gz": 12}, 1
    assert recx_json(*SHOW)["text"]["coverage"] == 0.05 and 61 in waits


@pytest.mark.parametrize(("name", "value"), [("ALL_PROXY", "socks://proxy.invalid"), ("NO_PROXY", "[::1]")])
def test_a_wrong_proxy_variable_is_named(server, name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    monkeypatch.setenv(name.lower(), value)
    said = refused("download_failed", *SHOW)
    assert name in said and "by hand" in said and not server.requests


def test_a_socks_proxy_does_not_stop_a_download_that_needs_none(server, small_beauty, monkeypatch):
    monkeypatch.setenv("all_proxy", "socks5://proxy.invalid:1080")
    assert recx_json(*SHOW)["counts"]["users"] == 60


def test_a_later_command_goes_on_with_a_failed_download(server, small_beauty):
    server.cuts, server.resumes = {"meta_Beauty.json.gz": 6}, False
    assert "broke off after 5 bytes" in refused("download_failed", *SHOW)
    assert not Path("dataset_atomic").exists()
    server.resumes = True
    assert recx_json(*SHOW)["text"]["coverage"] == 0.05
    assert server.starts[-1] == 5 and server.requests.count("reviews_Beauty_5.json.gz") == 1


def test_other_counts_than_the_published_ones_are_refused(server):
    assert "60 users, not 22,363" in refused("download_failed", *SHOW)
    assert files() == []


def test_a_missing_file_says_what_to_do(server):
    assert "recx convert movielens ml-1m.zip" in refused("download_failed", "data", "show", "ml-1m")


def test_a_read_only_data_path_sends_the_data_to_the_cache(server, small_beauty, monkeypatch):
    monkeypatch.setattr(catalogue, "is_writable", lambda folder: False)
    assert "recx-home" in recx_json(*SHOW)["path"] and not Path("dataset_atomic").exists()
    assert "recx-home" in recx_json(*SHOW, "--offline")["path"]


def test_offline_names_the_files_and_a_command_that_works(server):
    message = refused("not_found", *SHOW, "--offline")
    assert all(url in message for url in catalogue.entries()["amazon-beauty"].urls) and not server.requests
    for name, content in BEAUTY.items():
        Path(name).write_bytes(content)
    recx(*shlex.split(message.splitlines()[-1])[1:])
    assert recx_json(*SHOW, "--offline")["counts"]["users"] == 60


def tar_gz(*members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for name, body in members:
            info = tarfile.TarInfo(name)
            if isinstance(body, Path):
                info.type, info.linkname, body = tarfile.SYMTYPE, str(body), b""
            info.size = len(body)
            tar.addfile(info, io.BytesIO(body))
    return content.getvalue()


def test_archives_are_checked_and_stay_in_their_folder(server, monkeypatch):
    log = ("K/data/log_standard_1.csv", b"user_id,video_id,time_ms,is_click\n0,0,1650485801301,1\n")

    def serve(*members):
        server.files["KuaiRand-Pure.tar.gz"] = content = tar_gz(*members)
        change_entry(
            monkeypatch, "kuairand-pure", counts={}, md5={"KuaiRand-Pure.tar.gz": hashlib.md5(content).hexdigest()}
        )

    server.files["KuaiRand-Pure.tar.gz"] = tar_gz(log)
    assert "MD5" in refused("download_failed", "data", "show", "kuairand-pure")
    serve(log, ("K/../../log_standard_2.csv", b"x"))
    assert "outside the destination" in refused("download_failed", "data", "show", "kuairand-pure")
    shutil.rmtree(catalogue.download_home().with_name("downloads"))  # Its checksum was right, so it was kept.
    serve(log, ("link", Path.cwd()), ("link/escaped", b"x"))
    assert recx_json("data", "show", "kuairand-pure")["counts"]["interactions"] == 1
    assert "escaped" not in files()


KUAIRAND_LOG = ("K/data/log_standard_1.csv", b"user_id,video_id,time_ms,is_click,tab\n0,0,1650485801301,1,4\n")


def serve_kuairand(server, monkeypatch, name, *others):
    (file_name,) = catalogue.entries()[name].file_names
    server.files[file_name] = content = tar_gz(KUAIRAND_LOG, *others)
    change_entry(monkeypatch, name, md5={file_name: hashlib.md5(content).hexdigest()})


def test_a_download_with_the_right_checksum_survives_wrong_counts(server, monkeypatch):
    serve_kuairand(server, monkeypatch, "kuairand-pure")
    for _ in range(2):
        message = refused("download_failed", "data", "show", "kuairand-pure")
    assert "1 users, not 27,077" in message and len(server.requests) == 1
    recx(*shlex.split(message.splitlines()[-1])[1:])
    assert recx_json("data", "show", "kuairand-pure")["counts"]["users"] == 1


def test_a_full_disk_keeps_the_download_and_unread_files_need_no_room(server, monkeypatch):
    videos = "K/data/video_features_basic_1k.csv", b"video_id,music_type\n0,9.0\n"
    serve_kuairand(server, monkeypatch, "kuairand-1k", videos, ("K/data/video_features_statistic_1k.csv", bytes(5000)))
    change_entry(monkeypatch, "kuairand-1k", md5={})
    disk = SimpleNamespace(free=10)
    monkeypatch.setattr(folders, "shutil", SimpleNamespace(**vars(shutil) | {"disk_usage": lambda _: disk}))
    assert "The download is kept" in refused("download_failed", "data", "show", "kuairand-1k")
    disk.free = 1000
    assert list(recx_json("data", "show", "kuairand-1k")["domains"]) == ["9.0"] and len(server.requests) == 1
    assert list(recx_json("data", "show", "kuairand-1k", "--set", "DOMAIN_FIELD=domain")["domains"]) == ["4"]
    assert "--domain tab" in catalogue.entries()["kuairand-1k"].by_hand(Path("data"))


@pytest.mark.parametrize("checksum", [True, False])
def test_a_download_that_stopped_after_its_last_byte_is_not_repeated(server, checksum):
    name, content = next(iter(BEAUTY.items()))
    Path("file.partial").write_bytes(content)
    Path("file.version").write_text("")
    md5 = hashlib.md5(content).hexdigest() if checksum else None
    download.download(f"http://127.0.0.1:{server.server_port}/{name}", Path("file"), md5, SILENT)
    assert Path("file").read_bytes() == content and files() == ["file"]
    assert server.starts == ([] if checksum else [len(content)])


@pytest.mark.skipif(not shutil.which("openssl"), reason="It needs openssl to make a certificate.")
def test_a_refused_certificate_is_not_tried_again(server, monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), check=True, capture_output=True)
    context, connections = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain("certificate.pem", "key.pem")

    def accept():
        connection, address = server.socket.accept()
        connections.append(address)
        return context.wrap_socket(connection, server_side=True), address

    server.get_request = accept
    monkeypatch.setenv("RECX_MIRROR", f"https://127.0.0.1:{server.server_port}")
    message = refused("download_failed", *SHOW)
    assert "certificate was refused" in message and "RECX_MIRROR" in message and "Try again" not in message
    assert len(connections) == 1


def test_online_retail_is_converted_with_its_options_also_by_hand(server, monkeypatch):
    day = datetime(2010, 12, 1, 8, 26)
    rows = [
        ["InvoiceNo", "StockCode", "Description", "Quantity", "InvoiceDate", "UnitPrice", "CustomerID", "Country"],
        [536365, "85123A", "HEART HOLDER", 6, day, 2.55, 17850, "United Kingdom"],
        [536365, 71053, "METAL LANTERN", 6, day, 3.39, 17850, "United Kingdom"],
        ["C536379", "D", "Discount", -1, day, 27.5, 14527, "United Kingdom"],
        [536414, 71053, None, 56, day, 0, None, "United Kingdom"],
    ]
    with zipfile.ZipFile("online+retail.zip", "w") as archive:
        archive.write(workbook("Online Retail.xlsx", Sales=rows))
    server.files["online+retail.zip"] = Path("online+retail.zip").read_bytes()
    change_entry(monkeypatch, "online-retail", counts={"users": 2, "items": 2, "interactions": 3})
    entry = catalogue.entries()["online-retail"]
    fetched = catalogue.fetch(entry, Path("fetched"), False, SILENT)
    recx(*shlex.split(entry.by_hand(Path("by-hand")).splitlines()[-1])[1:])
    for name in ("online-retail.inter", "online-retail.item"):
        assert (fetched / name).read_text() == Path("by-hand/online-retail", name).read_text()
    assert "71053\tMETAL LANTERN" in (fetched / "online-retail.item").read_text()


def test_a_sensor_set_is_fetched_and_its_counts_are_checked(server):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in hhar_files().items():
            archive.writestr(name, text)
    server.files["Activity%20recognition%20exp.zip"] = content.getvalue()
    entry = catalogue.entries()["hhar"]
    assert "recx convert hhar 'Activity recognition exp.zip'" in entry.by_hand(Path("data"))
    with pytest.raises(DownloadFailed, match="1 subjects, not 9"):
        catalogue.fetch(entry, Path("data"), False, SILENT)
    for _ in range(2):
        catalogue.fetch(dataclasses.replace(entry, counts={"subjects": 1}), Path("data"), False, SILENT)
    assert files() == ["conversion.json", "hhar.npz"] and len(server.requests) == 2


def test_every_entry_is_complete_and_listed():
    listed = {row["name"]: row["status"] for row in recx_json("data", "list")}
    for name, entry in catalogue.entries().items():
        assert entry.format in FORMATS and entry.credit and entry.terms and listed[name] == "to download"
        assert all(url.startswith("https://") or "uni-mannheim.de/" in url for url in entry.urls)
        assert set(entry.md5) <= set(entry.file_names)
    assert listed["ml-100k"] == "built in"


def test_a_download_of_a_table_with_its_items_and_users(server, monkeypatch):
    """The columns are those of the files that MRFF's authors published."""
    events = "".join(f"{n % 3},{n % 5},{1685336204570 + n},{n % 2}\n" for n in range(30))
    server.files = {
        "df.csv": f"user_id,video_id,timestamp,is_click\n{events}".encode(),
        "video_features.csv": b"video_id,item_type,upload_type\n0,0,29\n1,1,29\n2,0,3\n3,1,3\n4,0,3\n",
        "user_features.csv": b"user_id,onehot_feat1\n2,1\n0,1\n1,2\n",
    }
    change_entry(monkeypatch, "kuaisar-r", counts={"users": 3})
    result = recx_json("train", "--model", "MRFF", "--dataset", "kuaisar-r", "--set", "rounds=1")
    assert result["features"] == {"item": ["item_type", "upload_type"], "user": ["onehot_feat1"]}
    for name, content in server.files.items():
        Path(name).write_bytes(content)
    by_hand = catalogue.entries()["kuaisar-r"].by_hand(Path("mine")).splitlines()[-1]
    assert set(recx_json(*shlex.split(by_hand)[1:])["side_files"]) == {"item", "user"}


def test_half_of_movielens_is_its_first_users(server, monkeypatch):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(
            "ml-1m/ratings.dat", "".join(f"{user}::7::5::978300760\n" for user in (999, 2999, 3000, 10_000))
        )
    server.files["ml-1m.zip"] = content.getvalue()
    change_entry(monkeypatch, "ml-1m-half", counts={})
    assert recx_json("data", "show", "ml-1m-half")["counts"]["users"] == 2
