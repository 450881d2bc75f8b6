from pathlib import Path

from tests import plugins


def install_fault(folder, monkeypatch, fault):
    """One of faults.py, for the ranks that start from now on."""
    source = Path(__file__).with_name("faults.py").read_text()
    plugins.install(folder, monkeypatch, "faults", source, {"tokenloom.models": {"LlamaForCausalLM": "faults:family"}})
    monkeypatch.setenv("FAULT", fault)
