"""Running `smokecal evaluate` for the tables of docs/verification.md, and comparing its errors with baselines'."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from benchmarks.cases import prepare_case
from benchmarks.measurement import SMOKECAL_COMMAND, WORK_DIRECTORY, measure_command
from benchmarks.skill.pretrain import get_fold_weights

LEAD_BANDS = {"1-6": (1, 6), "7-24": (7, 24), "25-48": (25, 48)}
# The first and last issue times of the Washington 2015 cases.
START = "2015-08-17"
END = "2015-09-14"

# The rows of each table, by its title.
type Tables = dict[str, list[dict[str, object]]]


@dataclass(frozen=True)
class SkillRunner:
    """The options of one benchmark run. `cases` has the directories of cases that are already written, by name."""

    output_directory: Path
    cases: dict[str, Path]
    use_lightgbm: bool
    rscript: str | None
    fold_count: int

    def get_case(self, name: str) -> Path:
        """Return the directory of a Washington case, writing it on first use."""
        return self.cases.get(name) or prepare_case(name, WORK_DIRECTORY / name)

    def get_config(self, name: str) -> Path:
        """Return the configuration of a case, with a post-processor that was trained without 2015.

        That of `blank` omits its all-zero forecast, so it has monitors alone.
        """
        directory = self.get_case(name)
        text = (directory / "config.toml").read_text()
        if name == "blank":
            text = re.sub(r"\[forecast\]\n(\w.*\n)*", "", text)
        config = directory / "out_of_sample.toml"
        config.write_text(f"{text}\n[model]\nshape = '{get_fold_weights('a')}'\n")
        return config

    def run_evaluation(self, name: str, *arguments: object) -> pd.DataFrame:
        """Run `smokecal evaluate` and return its rows, with one column of log means for each model."""
        measure_command(*SMOKECAL_COMMAND, "evaluate", *arguments, "--out", self.output_directory / name, "--no-report")
        keys = ["site", "issue_time", "lead", "time_end", "observed"]
        return self.read_predictions(name).pivot(index=keys, columns="model", values="log_mean").reset_index()

    def read_predictions(self, name: str) -> pd.DataFrame:
        """Return the predictions of the latest evaluation called `name`."""
        return pd.read_parquet(self.output_directory / name / "predictions.parquet")

    def read_scores(self, name: str, file_name: str = "scores.csv") -> pd.DataFrame:
        """Return the scores of the latest evaluation called `name`, indexed by model, grouping and group."""
        scores = pd.read_csv(self.output_directory / name / file_name, dtype={"group": str})
        return scores.set_index(["model", "by", "group"]).sort_index()


def compute_mse(rows: pd.DataFrame, model: str) -> float:
    """Return the mean squared error of the column `model`; NaN if any row lacks it."""
    return float(((rows[model] - rows["observed"]) ** 2).mean(skipna=False))


def compare_with_baselines(rows: pd.DataFrame, headings: dict[str, str]) -> dict[str, object]:
    """Return each baseline's MSE under its heading, the operational model's, and its change from the lowest."""
    errors = {heading: compute_mse(rows, model) for model, heading in headings.items()}
    mse = compute_mse(rows, "operational")
    return errors | {"smokecal": mse, "Against the best baseline": f"{mse / min(errors.values()) - 1:+.1%}"}
