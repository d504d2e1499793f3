import pytest

from imgbuild.check.frameworks.tensorflow import built_with
from imgbuild.check.workers import Fault


def test_the_header_gives_the_versions_that_the_build_information_lacks(tmp_path):
    assert built_with({"cuda_version": "12.3", "cudnn_version": "8"}, tmp_path) == ("12.3", "8")
    with pytest.raises(Fault, match="names its CUDA"):
        built_with({}, tmp_path)
    (tmp_path / "cuda").mkdir()
    header = (
        '#define TF_CUDA_VERSION "12.5.1"\n#define TF_CUDART_VERSION "12"\n#define TF_CUDNN_VERSION "9"\n'
    )
    (tmp_path / "cuda/cuda_config.h").write_text(header)
    assert built_with({}, tmp_path) == ("12.5.1", "9")
