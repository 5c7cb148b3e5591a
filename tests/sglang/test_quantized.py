"""An SGLang server loads what `weights quantize` makes of the real model."""

import pytest

from programs import eventually
from quantized_model import QUANTIZATIONS, distance_from_kvlane, prose, quantize
from sglang_servers import Sglang, generate
from steps import PLAIN_FP8


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_its_log_probabilities_are_those_of_kvlane_serve(real_model, tmp_path, quantization):
    folder = quantize(real_model, tmp_path, quantization)
    prompt = prose(folder)
    with Sglang(folder, "null", "--dtype=float16", **PLAIN_FP8) as server:
        eventually(server.is_up)
        answer = generate(server, prompt, 1, return_logprob=True, logprob_start_len=0)
    scores = [score for score, *_ in answer["meta_info"]["input_token_logprobs"][1:]]
    # Float16 costs 0.004. The unquantized model is 0.1 away.
    assert distance_from_kvlane(folder, prompt, scores) < 0.015
