"""From a CSV or Parquet file to a cross-validated classifier to a C program.

    python examples/csv_to_c.py [data.csv] [--target COLUMN] [--categories COLUMN ...] [--out FOLDER]

The file has a header, a column of labels, and columns of numbers; name those of text with --categories. Without a file,
scikit-learn's wine data is used.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import basalt_compile as bc
from basalt_compile import ml

PROGRAM = r"""/* Prints the class for the features on the command line. model/model.h lists them. */
#include <stdio.h>
#include <stdlib.h>
#include "model/model.h"

static const char *const classes[] = MODEL_RUN_CLASS_NAMES;
static uint64_t workspace[MODEL_WORKSPACE_BYTES / 8 + 1];

int main(int count, char **arguments)
{
    double features[MODEL_RUN_IN_FEATURES_COUNT], probabilities[MODEL_RUN_CLASS_COUNT];
    int best = 0, wanted = MODEL_RUN_IN_FEATURES_COUNT;
    if (count != wanted + 1) return fprintf(stderr, "give %d numbers\n", wanted), 2;
    for (int i = 0; i < wanted; i++) {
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
    for (int i = 1; i < MODEL_RUN_CLASS_COUNT; i++) best = probabilities[i] > probabilities[best] ? i : best;
    puts(classes[best]);
    return 0;
}
"""


def read(options):
    dialect = {name: getattr(options, name) for name in ("separator", "decimal", "header", "encoding", "exact")}
    # As text, the labels 01 and 001 stay apart, and None is a label like any other.
    table = bc.read_table(options.table, text=[options.target or -1, *options.categories], **dialect)
    target = options.target or table.columns[-1]
    if table[target].isna().any():
        raise ValueError(f"row {table[target].isna().argmax() + 1} has no label in {target!r}")
    return table.drop(columns=target).rename(columns=str), table[target]  # with no header, the names are numbers


def choose(features, labels):
    numbers = features.select_dtypes(["number", "bool"])
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer((encoder, features.columns.isin(numbers.columns) == 0), remainder="passthrough")
    candidates = [ml.RandomForestClassifier(random_state=0)]  # the one that takes missing numbers
    if numbers.notna().all(axis=None):
        candidates += [ml.LogisticRegression(), ml.GaussianNB()]
    folds, scores = KFold(5, shuffle=True, random_state=0), {}
    for candidate in candidates:
        model = make_pipeline(columns, candidate)
        scores[model] = cross_val_score(model, features, labels, cv=folds, error_score="raise").mean()
        print(f"{type(candidate).__name__}: accuracy {scores[model]:.3f}")
    return max(scores, key=scores.get).fit(features, labels)


def build(model, folder):
    function = bc.compile(bc.from_sklearn(model, method="predict_proba"))
    function.export(folder / "model", name="model", max_dims={"batch": 1})
    (folder / "main.c").write_text(PROGRAM, encoding="utf-8")
    macros = ["-DWEIGHTS_FILE"] * (folder / "model" / "model_weights.bin").exists()
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run(
        [*compiler, "-O2", *macros, "main.c", "model/model.c", "-o", "classify", "-lm"], cwd=folder, check=True
    )


def as_arguments(model, row):
    """A row as C takes it. The code of a category is its place in the encoder's list."""
    encoder, values = model[0].named_transformers_["onehotencoder"], row.copy()
    for name, known in zip(
        row.select_dtypes(exclude=["number", "bool"]), getattr(encoder, "categories_", ()), strict=True
    ):
        values[name] = row[name].astype(object).map({text: code for code, text in enumerate(known) if text == text})
    return [*map(str, values.to_numpy(float)[0])]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", type=Path)
    parser.add_argument("--target", help="the column of labels; the last by default")
    parser.add_argument("--categories", nargs="+", default=[], metavar="COLUMN", help="the features that are text")
    parser.add_argument("--separator", help="by default, found from the file")
    parser.add_argument("--decimal", help="by default, found from the file")
    parser.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the first line has names")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--exact", action="store_true", help="keep apart texts that are spelled nearly alike")
    parser.add_argument("--out", type=Path, default=Path("build/classifier"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.table is None:
        options.table, wine = options.out / "wine.csv", load_wine(as_frame=True).frame
        wine.to_csv(options.table, index=False, sep=options.separator or ",", decimal=options.decimal or ".")
    try:
        features, labels = read(options)
        print(f"{len(features)} rows, {features.shape[1]} features, {labels.nunique()} classes in {labels.name!r}")
        model = choose(features, labels)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    build(model, options.out)
    row = features.iloc[-1:]
    command = ["./classify", *as_arguments(model, row)]
    answer = subprocess.run(command, cwd=options.out, capture_output=True, encoding="utf-8", check=True).stdout
    print(f"last row: C says {answer.strip()}, Python says {model.predict(row)[0]}")


if __name__ == "__main__":
    main()
