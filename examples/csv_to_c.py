"""From a CSV file to a cross-validated classifier to a C program.

    python examples/csv_to_c.py [data.csv] [--target COLUMN] [--separator ';'] [--decimal ','] [--out FOLDER]

The file has a header, a column of labels, and columns of numbers. Without one, scikit-learn's wine data is used.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_wine

import basalt_compile as bc
from basalt_compile import ml

PROGRAM = r"""/* Prints the number of the class for the features on the command line. */
#include <stdio.h>
#include <stdlib.h>
#include "model/model.h"

static uint64_t workspace[MODEL_WORKSPACE_BYTES / 8 + 1];

int main(int count, char **arguments)
{
    double features[FEATURES], probabilities[CLASSES];
    int best = 0;
    if (count != FEATURES + 1) return fprintf(stderr, "give %d numbers\n", FEATURES), 2;
    for (int i = 0; i < FEATURES; i++) {
        char *end;
        features[i] = strtod(arguments[i + 1], &end);
        if (*end || end == arguments[i + 1]) return fprintf(stderr, "not a number: %s\n", arguments[i + 1]), 2;
    }
#ifdef WEIGHTS_FILE
    static uint64_t weights[MODEL_WEIGHTS_BYTES / 8 + 1];
    FILE *file = fopen("model/model_weights.bin", "rb");
    if (!file || !fread(weights, MODEL_WEIGHTS_BYTES, 1, file)) return perror("model/model_weights.bin"), 1;
#else
    const void *weights = model_weights;
#endif
    if (model_run(weights, NULL, workspace, 1, features, probabilities)) return fputs("bad features\n", stderr), 1;
    for (int i = 1; i < CLASSES; i++) best = probabilities[i] > probabilities[best] ? i : best;
    printf("%d\n", best);
    return 0;
}
"""


def read(path, target, separator, decimal):
    table = pd.read_csv(path, sep=separator, decimal=decimal, skipinitialspace=True).dropna(how="all")
    unnamed = table.filter(regex=r"^Unnamed: \d+$")  # empty ones come from spreadsheets; row numbers are no feature
    table = table.drop(columns=unnamed.columns).rename(columns=str.strip)
    if table.shape[1] < 2 or unnamed.notna().any(axis=None) or not pd.api.types.is_integer_dtype(table.index):
        raise ValueError("the first line must name every column: check it, and --separator")
    if (target := target or table.columns[-1]) not in table:
        raise ValueError(f"there is no column {target!r}: --target takes one of {list(table.columns)}")
    labels = table[target].map(lambda label: label.strip() if isinstance(label, str) else label)
    return table.drop(columns=target), labels


def choose(features, labels):
    candidates = ["random_forest_classifier"]  # the one that takes missing values
    if features.notna().all(axis=None):
        candidates += ["logistic_regression", "gaussian_nb"]
    scores = {name: ml.cross_validate(name, features, labels, 5, "accuracy") for name in candidates}
    for name, score in scores.items():
        print(f"{name}: accuracy {score:.3f}")
    return ml.fit(max(scores, key=scores.get), features, labels)


def build(model, folder):
    bc.compile(model.to_graph("predict_proba")).export(folder / "model", name="model", max_dims={"batch": 1})
    (folder / "main.c").write_text(PROGRAM, encoding="utf-8")
    macros = [f"-DFEATURES={model.n_features_in_}", f"-DCLASSES={len(model.classes_)}"]
    macros += ["-DWEIGHTS_FILE"] * (folder / "model" / "model_weights.bin").exists()
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run(
        [*compiler, "-O2", *macros, "main.c", "model/model.c", "-o", "classify", "-lm"], cwd=folder, check=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", type=Path)
    parser.add_argument("--target", help="the column of labels; the last by default")
    parser.add_argument("--separator", default=",")
    parser.add_argument("--decimal", default=".")
    parser.add_argument("--out", type=Path, default=Path("build/classifier"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.csv is None:
        options.csv = options.out / "wine.csv"
        load_wine(as_frame=True).frame.to_csv(options.csv, index=False, sep=options.separator, decimal=options.decimal)
    try:
        features, labels = read(options.csv, options.target, options.separator, options.decimal)
        print(f"{len(features)} rows, {features.shape[1]} features, {labels.nunique()} classes in {labels.name!r}")
        model = choose(features, labels)
    except UnicodeDecodeError:
        sys.exit(f"{options.csv}: save the file as UTF-8")
    except (OSError, ValueError) as error:
        sys.exit(f"{options.csv}: {error}")
    build(model, options.out)
    row = features.iloc[-1:]
    command = ["./classify", *map(str, row.to_numpy(float)[0])]
    answer = subprocess.run(command, cwd=options.out, capture_output=True, text=True, check=True).stdout
    print(f"last row: C says {model.classes_[int(answer)]}, Python says {model.predict(row)[0]}")


if __name__ == "__main__":
    main()
