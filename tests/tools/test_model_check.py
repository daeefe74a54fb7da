"""The launcher asks for the model as the VM will: with no login and no cache of this machine's."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from tests.faults import copy_of
from tools.launcher import model
from tpukit import storage
from tpukit.config import Config
from tpukit.errors import UsageError
from tpukit.hub import layouts

WHOLE = ("config.json", "model.safetensors", "tokenizer_config.json")
MODELS = {
    "org/open/resolve/main": WHOLE,
    "org/gated/resolve/main": WHOLE,
    "org/private/resolve/main": WHOLE,
    "org/sharded/resolve/main": ("config.json", "model.safetensors.index.json"),
    "org/old/resolve/main": ("config.json", "pytorch_model.bin"),
    "org/old/resolve/refs%2Fpr%2F1": ("config.json", "pytorch_model.bin", "model.safetensors"),
    "org/google/resolve/main": ("bert_config.json", "bert_model.ckpt.index"),
    "org/empty/resolve/main": ("config.json",),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        folder, name = self.path[1:].rsplit("/", 1)
        repo = folder.split("/")[1]
        status, code = 200, None
        if repo == "busy":
            status = 503
        elif repo in ("gated", "private") and self.headers["Authorization"] != "Bearer hf_right":
            status, code = 401, "GatedRepo" if repo == "gated" else "RepoNotFound"
        elif folder not in MODELS:
            status, code = 404, "RevisionNotFound"
        elif name not in MODELS[folder]:
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_right")  # this machine is signed in
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model=org/gated", "It is gated, and the VM has no login"),
        ("--model=org/private", "--env HF_TOKEN"),
        ("--model=org/open --tokenizer=org/gated", "could not download --tokenizer=org/gated"),
        ("--model=org/open --revision=typo", "no such --revision"),
        ("--model=org/empty", "--from_scratch"),
        ("--model=org/busy", "--skip_model_check"),
    ],
)
def test_a_model_that_the_vm_could_not_load_costs_nothing(launch, cloud, flags, message):
    result = launch("--", *flags.split())
    assert (result.status, cloud.calls()) == (2, [])
    assert message in result.err


def test_a_token_without_access_costs_nothing(launch, cloud, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    result = launch("--env=HF_TOKEN", "--", "--model=org/gated")
    assert (result.status, cloud.calls()) == (2, [])
    assert "has no access" in result.err
    assert "hf_wrong" not in result.err


def test_a_folder_without_weights_costs_nothing(launch, cloud, bucket):
    storage.remove(f"{bucket.url}/model/model.safetensors")
    result = launch()
    assert (result.status, cloud.calls()) == (2, [])
    assert "no weights in model.safetensors" in result.err


@pytest.mark.parametrize(
    ("arguments", "needs_torch"),
    [("--skip_model_check -- --model=org/busy", False), ("-- --model=org/old", True)],
)
def test_the_vm_gets_pytorch_only_if_the_weights_need_it(launch, cloud, arguments, needs_torch):
    assert launch(*arguments.split()).status == 0
    installed = [call[-1] for call in cloud.arguments("pip")]
    assert installed == ["pip", ".[tpu]", *["torch>=2.6"] * needs_torch]


def check(location, variables=(), **flags):
    return model.check(Config.from_options(model=location, **flags), dict(variables))


@pytest.mark.parametrize(
    ("location", "options"),
    [
        ("org/gated", {"variables": {"HF_TOKEN": "hf_right"}}),
        ("org/sharded", {}),
        ("org/old", {"revision": "refs/pr/1"}),
        ("org/empty", {"from_scratch": True}),
        ("org/google", {}),
    ],
)
def test_models_of_the_hub_that_need_nothing_more(location, options):
    assert check(location, **options) == []


@pytest.mark.parametrize(
    "names",
    [
        *(("config.json", name) for name in layouts._FORMATS),
        ("bert_config.json", "model.ckpt-9.index", "model.ckpt-9.data-00000-of-00001"),
    ],
    ids=lambda names: names[1],
)
def test_every_layout_that_train_reads_is_launched(bucket, names):
    copy_of(dict.fromkeys(names, b"{}"), bucket.url)
    assert check(bucket.url) == ["torch"] * ("pytorch_model.bin" in names)


def test_an_adapter_is_judged_with_its_base(bucket):
    def adapter(base, weights="safetensors"):
        storage.remove(f"{bucket.url}/lora")
        settings = json.dumps({"base_model_name_or_path": base}).encode()
        files = {"adapter_config.json": settings, f"adapter_model.{weights}": b"weights"}
        return copy_of(files, f"{bucket.url}/lora")

    assert check(adapter("org/open")) == []
    assert check(adapter("org/old")) == check(adapter("org/open", "bin")) == ["torch"]
    for base, message in [("org/gated", "It is gated"), ("/models/bert", "will not have")]:
        with pytest.raises(UsageError, match=message):
            check(adapter(base))


def test_the_folder_of_an_unfinished_run_costs_nothing(launch, cloud, bucket):
    storage.write_bytes(f"{bucket.url}/model/run.json", b'{"maths": {}, "finished": false}')
    result = launch()
    assert (result.status, cloud.calls()) == (2, [])
    assert "has not finished" in result.err
