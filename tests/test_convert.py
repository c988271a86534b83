from conversion_checks import ConversionChecks


class TestEmulated(ConversionChecks):
    device, engine = "cpu", "emulated"
