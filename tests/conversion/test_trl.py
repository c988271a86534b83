from trl_checks import TrlChecks


class TestTrl(TrlChecks):
    pass
