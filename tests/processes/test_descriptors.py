from hostbridge.config import Config
from hostbridge.processes import descriptors, system


def test_a_raised_max_live_stands_where_the_default_is_lowered(monkeypatch):
    monkeypatch.setattr(system, "allow_many_descriptors", lambda: 2000)
    assert descriptors.fitted(Config()).agents.max_live < Config().agents.max_live
    assert descriptors.fitted(Config(agents={"max_live": 1000})).agents.max_live == 1000
