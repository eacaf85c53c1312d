"""The serving API, against the real Triton."""

import io
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from covidnets import Client
from covidnets.imaging.phantom import draw_phantom
from covidnets.protocol import SliceRecord, Verdict
from tests import samples as scans
from tests.models import CANVAS, CLASSES, canvases_of, picture, pytorch_probabilities
from tests.servers import INFER, ONE_FILE, http, rows

BLANK = scans.picture_bytes(np.zeros((200, 300), np.uint8))
DOCS = Path(__file__).parents[2] / "docs"


def invalid(match):
    return pytest.raises(
        InferenceServerException,
        match=match,
        check=lambda error: "INVALID_ARGUMENT" in error.status(),
    )


def test_served_probabilities_match_pytorch_at_any_batch_size(server, checkpoints):
    files = [picture(seed) for seed in range(16)]
    batches = [files[:1], files[1:3], files[3:8], files[8:]]
    served = np.concatenate(
        [server.classify(*batch).as_numpy("PROBABILITIES") for batch in batches]
    )
    assert np.abs(served - pytorch_probabilities(checkpoints, files)).max() < 0.01
    assert served.std(0).min() > 0.03, "the test's networks must tell slices apart"
    np.testing.assert_array_equal(server.classify(*files).as_numpy("PROBABILITIES"), served)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "WEBP", "JPEG"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P"])
def test_every_picture_form_gives_the_same_answer(server, format, mode):
    if format == "JPEG" and mode in ("RGBA", "P"):
        mode = "CMYK" if mode == "P" else "RGB"
    file = scans.picture_bytes(
        Image.fromarray(draw_phantom(1)).convert(mode), format, lossless=True, quality=100
    )
    decoded = scans.picture_bytes(Image.open(io.BytesIO(file)).convert("L"))
    found, expected = server.classify(file, decoded if format == "JPEG" else picture(1)).as_numpy(
        "PROBABILITIES"
    )
    assert found.min() >= 0
    np.testing.assert_array_equal(found, expected)


def test_a_refused_row_has_a_reason_and_no_result(server):
    answer = server.classify(picture(0)[:900], picture(0), BLANK, b"")
    assert answer.as_numpy("STATUS")[:, 0].tolist() == [b"error", b"ok", b"skipped", b"error"]
    refused = [0, 2, 3]
    assert all(answer.as_numpy("REASON")[refused, 0])
    assert not any(answer.as_numpy("LABEL")[refused, 0])
    assert (answer.as_numpy("PROBABILITIES")[refused] == -1).all()
    assert (answer.as_numpy("ACTIVATION_MAPS")[refused] == -1).all()
    alone = server.classify(picture(0)).as_numpy("PROBABILITIES")[0]
    np.testing.assert_array_equal(answer.as_numpy("PROBABILITIES")[1], alone)
    assert answer.as_numpy("LABEL")[1, 0].decode() == CLASSES[alone.argmax()]


def test_a_batch_of_only_refusals_is_answered_row_by_row(server):
    assert server.classify(BLANK, b"x").as_numpy("STATUS").shape == (2, 1)


@pytest.mark.parametrize(
    ("file", "reason"), [(BLANK, "skipped: a blank"), (b"", "error: the file is empty")]
)
def test_a_lone_refusal_is_an_invalid_argument(server, file, reason):
    with invalid(reason):
        server.classify(file)


def test_no_step_has_a_queue_policy_since_they_stall_triton(exported):
    configs = [path.read_text() for path in exported.glob("current/*/config.pbtxt")]
    assert len(configs) == 7
    assert not any("queue_policy" in config for config in configs)


def test_every_answer_names_its_model(server, exported):
    answer = server.classify(picture(0))
    model = json.loads(answer.as_numpy("MODEL").item())
    assert model == json.loads((exported / "current/release.json").read_text())["model"]
    assert json.loads(answer.as_numpy("RECORD").item())["model"] == model["id"]
    assert answer.get_response().model_version == "1"


def test_canvases_skip_preprocessing_and_give_the_same_answer(server):
    files = [picture(2), picture(3)]
    direct = server.infer("covidnets_canvas", CANVAS=canvases_of(files))
    for name in ("PROBABILITIES", "ACTIVATION_MAPS", "LABEL"):
        np.testing.assert_array_equal(direct.as_numpy(name), server.classify(*files).as_numpy(name))


def test_activation_maps_average_to_the_logits(server):
    answer = server.infer("covid_densenet", CANVAS=canvases_of([picture(0)]))
    np.testing.assert_allclose(
        answer.as_numpy("MAPS").mean((2, 3)), answer.as_numpy("LOGITS"), atol=1e-3
    )


def test_a_plain_caller_gets_the_same_verdict_as_the_client(server, tmp_path):
    paths = scans.write_series(tmp_path / "scan", count=7, seed=1)
    records = server.classify(*(path.read_bytes() for path in paths[::-1]), BLANK).as_numpy(
        "RECORD"
    )
    verdict = server.verdict(records[:, 0])
    with Client(server.url) as client:
        (study,) = client.predict(tmp_path).studies
    assert (verdict["label"], verdict["probabilities"]) == (study.label, study.probabilities)
    assert [str(paths[::-1][row]) for row in verdict["key_slices"]] == [
        each.path for each in study.key_slices
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model": "another"}, "different models"),
        ({"series": "1.2.3"}, "more than one series"),
        ({"member_probabilities": [[1, 0, 0]]}, "do not fit"),
        ({"member_probabilities": [[2, 0, 0]] * 2}, "must be RECORD outputs"),
        ({"status": "fine"}, "must be RECORD outputs"),
    ],
)
def test_the_study_model_refuses_records_that_do_not_belong(server, change, reason):
    record = server.classify(picture(0)).as_numpy("RECORD").item()
    with invalid(reason):
        server.verdict([record, json.dumps(json.loads(record) | change).encode()])


def test_a_study_without_a_classified_slice_has_no_verdict(server):
    with invalid("none of the study's slices"):
        server.verdict(server.classify(BLANK, BLANK).as_numpy("RECORD")[:, 0])


def outputs(classes=3, features=8, fill=0.0):
    shapes = {"LOGITS": (1, classes), "FEATURES": (1, features), "MAPS": (1, classes, 2, 3)}
    record = {
        "DRAFT": rows([b'{"status": "ok", "model": ""}']),
        "TICKET": np.zeros((1, 1), np.int64),
    }
    return record | {
        f"{name}_{n}": np.full(shape, fill, "f") for name, shape in shapes.items() for n in (0, 1)
    }


@pytest.mark.parametrize(
    ("model", "tensors"),
    [
        ("covid_resnet", {"CANVAS": np.zeros((1, CANVAS.width, CANVAS.height), np.uint8)}),
        ("covid_resnet", {"CANVAS": np.zeros((1, 0, 0), np.uint8)}),
        ("covid_densenet", {"CANVAS": np.zeros((1, CANVAS.height, CANVAS.width), np.float32)}),
        ("covidnets_canvas", {"CANVAS": np.zeros((1, 8, 8), np.uint8)}),
        ("covidnets", {"IMAGE": rows([b"x"] * 65)}),
        ("preprocess", {"ENSEMBLE_CANVAS": np.zeros((1, 8, 8), np.uint8)}),
        ("combine", {name: outputs()[name] for name in ("DRAFT", "TICKET")}),
        ("combine", outputs(classes=2)),
        ("combine", outputs(fill=np.nan)),
        ("combine", outputs() | {"DRAFT": rows([b"\xff"])}),
        ("covidnets_study", {"RECORDS": np.array([[b"[" * 100_000]], object)}),
        ("covidnets_study", {"RECORDS": np.empty((1, 0), object)}),
    ],
)
def test_inner_models_refuse_what_does_not_fit(server, model, tensors):
    with invalid(None):
        server.infer(model, **tensors)
    assert server.classify(picture(0)).as_numpy("STATUS").item() == b"ok"


@pytest.mark.parametrize("language", ["sh", "python"])
def test_the_documented_http_examples_work(server, tmp_path, language):
    section = (DOCS / "serving.md").read_text().split("## Plain HTTP")[1]
    code = re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]
    (tmp_path / "slice.png").write_bytes(picture(0))
    paths = scans.write_series(tmp_path / "scan")
    code = code.replace("8000", str(server.http_port))
    program = "sh" if language == "sh" else "python3"
    printed = subprocess.check_output([program, "-c", code], cwd=tmp_path, text=True)
    if language == "sh":
        expected = json.loads(server.classify(picture(0)).as_numpy("RECORD").item())[
            "probabilities"
        ]
        assert json.loads(f"{{{printed}}}") == {"probabilities": expected}
    else:
        records = server.classify(*(path.read_bytes() for path in paths)).as_numpy("RECORD")
        assert (
            json.loads(printed)["probabilities"] == server.verdict(records[:, 0])["probabilities"]
        )


def test_the_docs_name_every_output_and_field(server):
    outputs = server.grpc.get_model_metadata("covidnets").outputs
    names = [each.name for each in outputs] + [
        *SliceRecord.__struct_fields__,
        *Verdict.__struct_fields__,
    ]
    text = (DOCS / "serving.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_a_lone_refusal_over_http_is_a_400(server):
    status, body = http(server.http_port, INFER, BLANK, ONE_FILE)
    assert (status, b"skipped: a blank" in body) == (400, True)


def test_metrics_count_results_refusals_and_verdicts(server):
    def total(name):
        return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", server.metrics(), re.MULTILINE)))

    names = "covidnets_slices_total", "covidnets_refusals_total", "covidnets_studies_total"
    before = np.array([*map(total, names)])
    server.verdict(server.classify(picture(0), picture(1), BLANK).as_numpy("RECORD")[:, 0])
    assert ([*map(total, names)] - before).tolist() == [2, 1, 1]
    assert 'reason="a blank' in server.metrics()


def test_patient_details_reach_no_log_metric_or_error(server):
    good = scans.dicom_bytes(scans.ct_dataset(scans.chest()))
    odd = [
        scans.ct_dataset(scans.chest(), **{name: value})
        for name, value in [("Modality", "MR"), ("Rows", 9)]
    ]
    answer = server.classify(good, good[:-999], good[:400], *map(scans.dicom_bytes, odd))
    said = b" ".join(answer.as_numpy("REASON")[:, 0]).decode() + server.log + server.metrics()
    assert answer.as_numpy("STATUS")[:, 0].tolist().count(b"ok") == 1
    for detail in (*scans.PATIENT_NAME.split("^"), str(odd[0].SeriesInstanceUID)):
        assert detail not in said
