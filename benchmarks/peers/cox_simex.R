# Rscript cox_simex.R FILE.csv: CPU seconds for SIMEX's 400 refits, as a loop over coxph.
library(survival)
data <- read.csv(commandArgs(TRUE)[1])
w <- rowMeans(data[c("w", "w2")], na.rm = TRUE)
error_sd <- sqrt(mean((data$w - data$w2)^2, na.rm = TRUE) / 2 / (2 - is.na(data$w2)))
seconds <- system.time(for (zeta in c(0.5, 1, 1.5, 2)) for (copy in 1:100) {
  data$noisier <- w + sqrt(zeta) * error_sd * rnorm(length(w))
  vcov(coxph(Surv(time, event) ~ noisier + z, data))
})
cat(seconds[["user.self"]], "\n")
