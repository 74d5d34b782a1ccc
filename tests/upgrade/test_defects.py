from dataclasses import replace

import pytest

from tests.models import written
from tests.support import tiny
from tests.upgrade import probe_models
from tests.upgrade.stand_ins import ROOT, write_prefix, write_program
from tools.upgrade import defects
from tools.upgrade.prefix import Prefix, pinned_prefix

PROBED = {defect.probe: defect for defect in defects.DEFECTS}
UNAFFECTED = {
    "unequal_drafts": ("dense",),
    "copy_after_rollback": ("dense",),
    "regex_overflow": ("dense",),
    "accent_stripping": ("bert-with-accents",),
    "second_segment": ("bert", "bert-other-first-segment", "bert-other-first-segment"),
    "idle_threads": ("dense",),
    "replaced_kernel": ("mamba2-dense",),
}
"""With these models, and OpenMP held to one thread, each probe sees its defect as if mended."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probes")
    probe_models.write_all(folder)
    probe_models.write_bert(folder / "bert-with-accents.gguf", strip_accents=False)
    tiny.write_dense(folder / "dense.gguf")
    written.write("mamba2-dense", folder)
    return folder


@pytest.mark.parametrize("name", PROBED)
def test_a_probe_finds_its_defect_in_the_pin_and_only_where_it_is(models, name, monkeypatch):
    prefix, defect = pinned_prefix(ROOT), PROBED[name]
    finding = defects.probe(defect, prefix, models)
    assert finding.verdict == "stands", f"{finding.evidence}. If it is gone, so can its work-around be."
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    assert defects.run(replace(defect, models=UNAFFECTED[name]), prefix, models).verdict == "gone"
    assert defects.run(replace(defect, models=("missing",) * 3), prefix, models).verdict == "unknown"


def test_a_probe_that_does_not_build_or_dies_gives_no_verdict(tmp_path):
    prefix, defect = Prefix(write_prefix(tmp_path)), PROBED["accent_stripping"]
    finding = defects.probe(defect, prefix, tmp_path)
    assert (finding.verdict, "holds no libllama" in finding.evidence) == ("unknown", True)
    write_program(tmp_path / defect.probe, "#!/bin/sh\nkill -KILL $$\n")
    finding = defects.run(defect, prefix, tmp_path)
    assert (finding.verdict, finding.evidence) == ("unknown", "the probe ended with status -9 and no verdict")


def test_each_work_around_is_in_a_file_that_exists():
    assert [defect for defect in defects.DEFECTS if not (ROOT / defect.workaround).is_file()] == []
