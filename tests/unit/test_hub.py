"""Models by their hub ids. The hub is a folder here."""

import shutil
from unittest import mock

import pytest

import pagedcl
from pagedcl.loading import load_model
from tests.exports import unpack
from tests.models.folders import (
    CHAT_TEMPLATE,
    config_of,
    tensors_of,
    write_checkpoint,
    write_json,
    write_tokenizer,
)

QUESTION = [{"role": "user", "content": "hi"}]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with one repository, whose files the test puts into `hub.folder`."""
    import huggingface_hub

    root = tmp_path / "cache" / "models--someone--tiny"
    snapshot, folder = root / "snapshots" / "abc", tmp_path / "repository"

    def download(repository, allow_patterns):
        if repository != "someone/tiny":
            raise OSError("404")
        for each in snapshot, root / "refs":
            each.mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text("abc")
        for name in allow_patterns:
            if (folder / name).exists():
                shutil.copy(folder / name, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=download))
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda _: [path.name for path in folder.iterdir()]
    )
    return mock.Mock(folder=folder, snapshot=snapshot, download=huggingface_hub.snapshot_download)


def test_only_one_form_of_a_model_is_downloaded_and_only_once(hub):
    write_tokenizer(write_checkpoint(hub.folder, config_of("llama"), tensors_of("llama")))
    shutil.copytree(unpack("llama"), hub.folder, dirs_exist_ok=True)
    assert load_model("someone/tiny").eos_token_ids == {2}
    assert not (hub.snapshot / "model.safetensors").exists()
    hub.download.reset_mock()
    load_model("someone/tiny")
    assert not hub.download.called
    (hub.snapshot / "openvino_model.bin").unlink()
    load_model("someone/tiny")
    assert (hub.snapshot / "openvino_model.bin").exists()


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_downloaded(hub):
    write_checkpoint(hub.folder, config_of("gpt2"), tensors_of("llama"))
    with pytest.raises(pagedcl.ModelError, match="optimum-cli export"):
        load_model("someone/tiny")
    assert not (hub.snapshot / "model.safetensors").exists()


def test_a_wrong_name_says_where_it_was_looked_for(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exports").mkdir()
    for path in "exports/typo", "./typo", "typo.xml", tmp_path / "typo", "a prompt " * 99, "x" * 300 + "/y":
        with pytest.raises(pagedcl.ModelError, match="no folder or file"):
            load_model(path)
    assert not hub.download.called
    with pytest.raises(pagedcl.ModelError, match="hub did not supply it: 404"):
        load_model("someone/else")
    with pytest.raises(pagedcl.InputError):
        load_model(None)


@pytest.fixture
def cached(hub):
    """A chat model that another program has put into the cache."""
    write_tokenizer(write_checkpoint(hub.folder, config_of("llama"), tensors_of("llama")), chat_template=None)
    write_json(hub.folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    write_json(hub.folder / "generation_config.json", {"eos_token_id": 7})
    (hub.folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    hub.download("someone/tiny", [path.name for path in hub.folder.iterdir()])
    hub.download.reset_mock()
    return hub.snapshot


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja", "generation_config.json"])
def test_the_rest_of_a_partial_copy_is_fetched(hub, cached, name):
    load_model("someone/tiny")
    assert not hub.download.called
    (cached / name).unlink()
    source = load_model("someone/tiny")
    assert source.tokenizer.render_chat(QUESTION) == "<s>user: hi</s>assistant:"
    assert source.eos_token_ids == {2, 7}


def test_a_partial_copy_is_not_taken_for_a_whole_one_without_the_hub(hub, cached):
    hub.download.side_effect = OSError("no network")
    (cached / "chat_template.jinja").unlink()
    with pytest.warns(UserWarning, match="has no chat_template.jinja.*no network"):
        tokenizer = load_model("someone/tiny").tokenizer
    with pytest.raises(pagedcl.ModelError, match="chat template is empty or missing"):
        tokenizer.render_chat(QUESTION)
    (cached / "tokenizer_config.json").unlink()
    with pytest.raises(pagedcl.ModelError, match=r"has no tokenizer_config\.json"):
        load_model("someone/tiny")


def test_an_adapter_on_the_hub_is_refused_before_the_weights_are_downloaded(hub):
    write_checkpoint(hub.folder, config_of("llama"), tensors_of("llama"))
    write_json(hub.folder / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(pagedcl.ModelError, match="adapter"):
        load_model("someone/tiny")
    assert not (hub.snapshot / "model.safetensors").exists()
