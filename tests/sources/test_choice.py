import pytest

from llama_actors.errors import LoadError
from llama_actors.sources.checkpoint import choose_gguf

SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
SIDECARS = ["mmproj-F16.gguf", "imatrix_m.gguf", "m.imatrix.gguf", "mtp-m-Q4_0.gguf", "m-MTP-Q4_0.gguf"]
NAMES = ["m-BF16.gguf", "m.f16.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-Q4_K_S.gguf", *SPLIT, *SIDECARS]


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        (NAMES, None, ["m-Q4_K_M.gguf"]),
        (NAMES, "q4_k_s", ["m-Q4_K_S.gguf"]),
        (NAMES, "F16", ["m.f16.gguf"]),
        (NAMES, "UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (NAMES, "m-bf16.gguf", ["m-BF16.gguf"]),
        (NAMES, "Q8_0", SPLIT),
        (["m-F16.gguf", *SPLIT], None, SPLIT),
        (["m-Q8_0.gguf", *SPLIT], None, ["m-Q8_0.gguf"]),
        (["model.gguf", *SIDECARS], None, ["model.gguf"]),
        (["m-MTP-Q4_0.gguf", "mtp-m-Q4_0.gguf"], None, ["m-MTP-Q4_0.gguf"]),
        (["m-Q4_K_M.gguf", "dspark-m-Q4_K_M.gguf", "m-DFlash-Q4_K_M.gguf"], None, ["m-Q4_K_M.gguf"]),
        (["m-Q8_0.gguf", "dspark-m-Q4_K_M.gguf"], None, ["m-Q8_0.gguf"]),
        (["m-MTP-Q4_K_M.gguf"], None, ["m-MTP-Q4_K_M.gguf"]),
        (["m-MTP-Q4_K_M.gguf", "m-F16.gguf"], "m-MTP-Q4_K_M.gguf", ["m-MTP-Q4_K_M.gguf"]),
        (["m-F16.gguf", "m-UD-Q4_K_XL.gguf", "m-UD-Q8_K_XL.gguf"], None, ["m-UD-Q4_K_XL.gguf"]),
        (["m-F16.gguf", "m-IQ4_XS.gguf", "m-IQ4_NL.gguf"], None, ["m-IQ4_XS.gguf"]),
        (["m-BF16.gguf", "m-MXFP4_MOE.gguf", "m-IQ2_M.gguf"], None, ["m-MXFP4_MOE.gguf"]),
        (["m-F16.gguf", "m-Q5_K_S.gguf", "m-Q5_0.gguf"], None, ["m-Q5_0.gguf"]),
        (["m-Q4_0-imatrix.gguf", "m.imatrix.gguf"], None, ["m-Q4_0-imatrix.gguf"]),
        (["m-Q4_0.gguf", "model.safetensors"], None, ["m-Q4_0.gguf"]),
        (["m-Q4_0.gguf", "model.safetensors"], "F16", []),
    ],
)
def test_the_tag_picks_one_model_with_all_its_parts(names, tag, chosen):
    assert choose_gguf(names, tag, where="org/repo") == chosen


@pytest.mark.parametrize(
    ("names", "tag", "message"),
    [
        (NAMES, "Q4_K", "no Q4_K model; choose from .*m-Q4_K_M.gguf"),
        (NAMES, "Q4_0", "no Q4_0 model"),
        (SPLIT[:1], None, "lacks Q8_0/m-Q8_0-00002-of-00002"),
        (["m-1B-Q4_0.gguf", "m-70B-Q4_0.gguf"], "Q4_0", "several models"),
        (["mmproj-F16.gguf"], None, "neither a GGUF model nor"),
        (["config.json", "pytorch_model.bin"], None, "pickled"),
        (["adapter_config.json", "adapter_model.safetensors"], None, "is an adapter"),
    ],
)
def test_no_model_is_guessed(names, tag, message):
    with pytest.raises(LoadError, match=message):
        choose_gguf(names, tag, where="org/repo")
