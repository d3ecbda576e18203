"""The files in which XGBoost and LightGBM save their models."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from basalt_compile.errors import ParameterError, import_extra

_XGBOOST_WRAPPERS = {"classifier": "XGBClassifier", "regressor": "XGBRegressor", "ranker": "XGBRanker"}
# Its last key, in JSON or UBJSON. XGBoost reads past the end of a file that is cut short, until memory runs out.
_XGBOOST_END = re.compile(rb'version("\s*:\s*\[[\d,\s]+\]\s*|\[#L\0{7}\x03(i.){3})\}\s*\Z', re.DOTALL)


def _xgboost(path: Path) -> Any:
    """The estimator that saved the file, which stops at its best iteration as a `Booster` does not; or the booster."""
    xgboost, content = import_extra("xgboost", "boosters"), bytearray(path.read_bytes())
    refusal = ParameterError(f"{path} is not a whole model that XGBoost's save_model wrote")
    if not _XGBOOST_END.search(content[-200:]):
        raise refusal
    try:
        booster = xgboost.Booster(model_file=content)
    except (xgboost.core.XGBoostError, UnicodeError) as error:
        raise refusal from error
    kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    if kind not in _XGBOOST_WRAPPERS:
        return booster
    wrapper = getattr(xgboost, _XGBOOST_WRAPPERS[kind])()
    wrapper.load_model(content)
    return wrapper


def _lightgbm(path: Path) -> Any:
    lightgbm = import_extra("lightgbm", "boosters")
    try:
        text = path.read_text("utf-8")
        if "\npandas_categorical:" not in text and not text.rstrip().endswith("end of parameters"):
            raise ValueError("it is cut short")  # on which LightGBM may end the process, or lose the categories
        return lightgbm.Booster(model_str=text)
    except (lightgbm.basic.LightGBMError, ValueError) as error:
        raise ParameterError(f"{path} is not a whole model that LightGBM's save_model wrote: {error}") from error


def read(path: Path) -> Any:
    """The model in a file, which is known by how it begins; or None if it is neither library's."""
    with path.open("rb") as file:
        start = file.read(5)
    if start.startswith(b"{"):  # JSON or UBJSON
        return _xgboost(path)
    return _lightgbm(path) if start in (b"tree\n", b"tree\r") else None
