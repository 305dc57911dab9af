"""Fine-tune a small encoder on labelled texts from a CSV file, export it, and query the export.

Needs the `huggingface` and `text` extras. The default file holds made-up, model-labelled requests.
"""

import argparse
import csv
import sys
import unicodedata
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_attention as ka

QUERIES = ["Where is my package?", "I can't log in.", "You took too much money from me."]
DELIMITERS = ",;\t|"


def find_header(lines: list[str], columns: list[str], delimiters: str) -> tuple[int, str]:
    """The index of the first line that names the `columns`, and the delimiter between them."""
    wanted = {name.casefold() for name in columns}
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if wanted <= {name.strip().casefold() for name in row}:
                return index, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(
        f"no line names the columns {columns}, and the first is {first[:80]!r}. "
        "Add a header, or pass --columns or --delimiter"
    )


def column_of(name: str, header: list[str]) -> int:
    """By the exact name, or else in any case."""
    found = [i for i, x in enumerate(header) if x == name] or [
        i for i, x in enumerate(header) if x.casefold() == name.casefold()
    ]
    if len(found) != 1:
        raise ValueError(f"it needs one column named {name!r}, but has {header}")
    return found[0]


def read_rows(path: Path, columns: list[str], delimiter: str | None) -> list[tuple[str, str]]:
    """Each row's text and label, from the two `columns`. Lines above the header are a title."""
    csv.field_size_limit(2**31 - 1)  # A text may be a whole document.
    with path.open(encoding="utf-8-sig", newline="") as file:
        raw = file.readlines()
    start, delimiter = find_header(raw, columns, delimiter or DELIMITERS)
    reader = csv.reader(raw[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = [(start + reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(
            f"the quotes do not match, at or before line {start + reader.line_num} ({error})"
        ) from error
    header = [x.strip() for x in lines[0][1]]
    text, label = (column_of(name, header) for name in columns)
    spellings: dict[str, str] = {}
    for number, row in lines[1:]:
        if len(row) != len(header):
            raise ValueError(f"line {number} has {len(row)} fields, and the header {len(header)}")
        if not row[label].strip():
            raise ValueError(f"line {number} has no label")
        if [name.strip() for name in row] == header:
            raise ValueError(f"line {number} repeats the header")
        name = row[label].strip()
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (earlier := spellings.setdefault(folded, name)) != name:
            raise ValueError(
                f"line {number} has the label {name!r}, and another {earlier!r}: spell them alike"
            )
    rows = [(row[text], row[label].strip()) for _, row in lines[1:]]
    if len({name for _, name in rows}) < 2:
        raise ValueError("it needs at least two different labels")
    return rows


def train(
    rows: list[tuple[str, str]], tokenizer: ka.text.Tokenizer, options: argparse.Namespace
) -> keras.Model:
    names, labels = np.unique([label for _, label in rows], return_inverse=True)
    model = ka.from_huggingface(
        options.checkpoint, task="classification", class_count=len(names), class_names=names
    )
    examples = tf.data.Dataset.from_tensor_slices(([text for text, _ in rows], labels))
    examples = examples.shuffle(len(rows), reshuffle_each_iteration=False)
    held_out = max(len(rows) // 5, 1)

    def batches(part: tf.data.Dataset) -> tf.data.Dataset:
        return part.batch(options.batch_size).map(lambda texts, y: (tokenizer(texts), y))

    # XLA would compile again for each batch's length.
    model.compile(keras.optimizers.Adam(options.learning_rate), jit_compile=False)
    model.fit(
        batches(examples.skip(held_out).shuffle(len(rows))),
        validation_data=batches(examples.take(held_out)),
        epochs=options.epochs,
        shuffle=False,
        verbose=2,
    )
    return model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="*", default=QUERIES)
    parser.add_argument(
        "--csv", type=Path, default=Path(__file__).with_name("support_requests.csv")
    )
    parser.add_argument("--columns", nargs=2, default=["text", "label"], metavar=("TEXT", "LABEL"))
    parser.add_argument("--delimiter", help="by default a comma, semicolon, tab or bar")
    parser.add_argument("--checkpoint", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--max-length", type=int, default=128, help="in tokens; the rest is cut")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--output", type=Path, default=Path("output/classify_text"))
    options = parser.parse_args(argv)
    try:
        rows = read_rows(options.csv, options.columns, options.delimiter)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"Cannot read {options.csv} as CSV in UTF-8: {error}.")

    keras.utils.set_random_seed(0)
    tokenizer = ka.text.Tokenizer.from_huggingface(
        options.checkpoint, max_length=options.max_length
    )
    model = train(rows, tokenizer, options)
    limits = {"max_rows": 256, "max_tokens": 256 * options.max_length}
    path = ka.export_saved_model(model, options.output / "served", tokenizer=tokenizer, **limits)
    model.save(options.output / "model.keras")
    print(f"Saved {options.output / 'model.keras'}, and exported to {path}")

    served = tf.saved_model.load(path)
    answer = served.signatures["serving_default"](text=tf.constant(options.queries))
    for query, label, scores in zip(
        options.queries, answer["labels"], answer["scores"], strict=True
    ):
        print(f"{label.numpy().decode()}\t{max(scores):.3f}\t{query}")


if __name__ == "__main__":
    main()
