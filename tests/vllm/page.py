"""The tests take their flag from docs/vllm.md."""

import json
import re

from support import ROOT

PAGE = (ROOT / "docs/vllm.md").read_text()


def flags_in(text):
    return [json.loads(flag) for flag in re.findall(r"--kv-transfer-config '(.*?)'", text, re.S)]


FLAG = flags_in(PAGE)[0]
WEIGHTS_FLAG = json.loads(re.findall(r"--weight-transfer-config '(.*?)'", PAGE)[0])
MULTI = {"kv_connector": "MultiConnector", "kv_connector_module_path": None}
