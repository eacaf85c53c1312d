import pytest

from benchmarks.gpu.tables import render

_results = []


@pytest.fixture(autouse=True)
def _keep_result(benchmark):
    yield
    if benchmark.extra_info:
        _results.append(benchmark.extra_info)


def pytest_terminal_summary(terminalreporter):
    if _results:
        terminalreporter.section("GPU")
        terminalreporter.write_line("\n".join(render(_results)))
