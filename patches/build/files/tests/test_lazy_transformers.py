"""transformers is imported by the functions that use it, not by `import mamba_ssm`."""

import contextlib
import sys
from types import SimpleNamespace

import torch
from helpers.importing import load, module, separate_imports


def test_transformers_is_imported_on_use(tmp_path, monkeypatch):
    with separate_imports({"selective_scan_cuda": module("selective_scan_cuda")}):
        with monkeypatch.context() as patch:
            for name in {"transformers", *(name for name in sys.modules if name.startswith("transformers."))}:
                patch.setitem(sys.modules, name, None)
            with contextlib.suppress(ImportError):
                load("models.mixer_seq_simple")
            imported = "mamba_ssm.models.mixer_seq_simple" in sys.modules
        assert imported, "the package needs transformers to import"
        decode, hf = load("utils.generation").decode, load("utils.hf")

    def count_up(input_ids, **kwargs):
        return SimpleNamespace(logits=torch.nn.functional.one_hot(input_ids[:, -1:] + 1, 8).float())

    monkeypatch.setattr(
        torch.cuda, "Event", lambda enable_timing: None
    )  # decode() makes two, also when it times nothing
    assert decode(torch.tensor([[1]]), count_up, max_length=4).sequences.tolist() == [[1, 2, 3, 4]]
    (tmp_path / "config.json").write_text('{"d_model": 8}')
    assert hf.load_config_hf(str(tmp_path)) == {"d_model": 8}
    torch.save({"weight": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    assert list(hf.load_state_dict_hf(str(tmp_path))) == ["weight"]
