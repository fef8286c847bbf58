"""Least-squares baselines for tables of pairs. They share no code with smokecal."""

import numpy as np
import pandas as pd


def predict_daily_baselines(pairs, start):
    """Return log forecasts one day ahead, refitted daily: `persistence`, `linear`, and `lagged` with yesterday."""
    rows = pairs.assign(y=np.log1p(pairs.observed.clip(lower=0)), raw=np.log1p(pairs.forecast), intercept=1.0)
    previous_day = rows.assign(time=rows.time + pd.Timedelta(days=1))[["time", "site", "y", "raw"]]
    rows = rows.merge(previous_day.rename(columns={"y": "persistence", "raw": "raw_before"}), on=["time", "site"])
    feature_sets = {"linear": ["intercept", "raw"], "lagged": ["intercept", "raw", "persistence", "raw_before"]}
    predictions = []
    for day, today in rows[rows.time >= start].groupby("time"):
        training = rows[rows.time < day]
        predictions.append(today.assign(**_predict_by_least_squares(training, today, feature_sets)))
    return pd.concat(predictions)


def predict_hourly_baselines(pairs, start):
    """Return one site's log forecasts at leads 1-48 h, from a regression for each lead that is fitted before `start`.

    The columns are `no_forecast`, each forecast model alone, and `all`.
    """
    models = [column for column in pairs if column.startswith("forecast")]
    log_values = np.log1p(pairs.set_index("time")[["observed", *models]].clip(lower=0)).asfreq("h")
    day = log_values.rolling(24, min_periods=12).mean()
    smoothed = log_values.rolling(7, center=True, min_periods=3).mean()
    angle = log_values.index.hour * np.pi / 12
    observed = log_values.observed
    predictions = []
    for lead in range(1, 49):
        base_features = {
            "intercept": 1.0,
            "sin": np.sin(angle),
            "cos": np.cos(angle),
            "persistence": observed.shift(lead),
            "day": day.observed.shift(lead),
            "same_hour": observed.shift(24 * -(-lead // 24)),
        }
        terms = {
            model: {
                model: log_values[model],
                f"{model}_smoothed": smoothed[model],
                f"{model}_at_issue": log_values[model].shift(lead),
                f"{model}_day": day[model].shift(lead),
            }
            for model in models
        }
        model_features = {name: values for term in terms.values() for name, values in term.items()}
        rows = pd.DataFrame({"y": observed, **base_features, **model_features}).dropna()
        training = rows[rows.index < start]
        test = rows[rows.index >= start]
        feature_sets = {
            "no_forecast": [*base_features],
            **{model: [*base_features, *terms[model]] for model in models},
            "all": [*base_features, *model_features],
        }
        predicted = _predict_by_least_squares(training, test, feature_sets)
        predictions.append(test[["y", "persistence"]].assign(lead=lead, **predicted).reset_index())
    return pd.concat(predictions)


def _predict_by_least_squares(training, test, feature_sets):
    """Return the predictions of `y` in `test` from each named list of columns."""
    return {
        name: test[features] @ np.linalg.lstsq(training[features], training.y)[0]
        for name, features in feature_sets.items()
    }
