# An additive model for each lead band, refitted daily. Times are in days from the first issue that is scored.
suppressPackageStartupMessages(library(mgcv))
paths <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(paths[1], colClasses = "numeric")
rows$band <- findInterval(rows$lead, c(7, 25))
rows$predicted <- NA
set.seed(0)

curves <- c("latest", "last_day", "neighbor_latest", "smooth_forecast", "max_50")
linear_terms <- c("six_steps", "median", "same_hour", "neighbor_last_day", "forecast", "forecast_now", "hour_sin", "hour_cos")
for (day in 0:floor(max(rows$issue_time))) {
  for (band in 0:2) {
    training <- which(rows$band == band & rows$time_end <= day & rows$time_end >= day - 30)
    training <- rows[sample(training, min(length(training), 15000)), ]
    select_varying <- function(names) names[sapply(training[names], function(x) length(unique(x)) > 10)]
    terms <- c(sprintf("s(%s, bs = 'cr', k = 5)", select_varying(curves)), select_varying(linear_terms), "s(longitude, latitude, k = 12)")
    # Adjacent rows are strongly correlated, so gamma increases the smoothing beyond that of REML.
    model <- bam(reformulate(terms, "observed"), data = training, discrete = TRUE, gamma = 10)
    today <- which(rows$band == band & floor(rows$issue_time) == day)
    test <- rows[today, ]
    for (name in curves) test[[name]] <- pmin(pmax(test[[name]], min(training[[name]])), max(training[[name]]))
    rows$predicted[today] <- predict(model, test)
  }
}
write.csv(data.frame(row = seq_len(nrow(rows)), predicted = rows$predicted), paths[2], row.names = FALSE)
