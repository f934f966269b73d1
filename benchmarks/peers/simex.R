# Rscript simex.R FILE.csv: CPU seconds for SIMEX's 400 logistic refits, as a loop over glm.
data <- read.csv(commandArgs(TRUE)[1])
data$w1 <- log((data$SBP21 + data$SBP22) / 2 - 50)
data$w2 <- log((data$SBP31 + data$SBP32) / 2 - 50)
w <- (data$w1 + data$w2) / 2
error_sd <- sqrt(mean((data$w1 - data$w2)^2) / 4)
seconds <- system.time(for (zeta in c(0.5, 1, 1.5, 2)) for (copy in 1:100) {
  noisier <- w + sqrt(zeta) * error_sd * rnorm(length(w))
  vcov(glm(data$FIRSTCHD ~ noisier + data$AGE, family = binomial))
})
cat(seconds[["user.self"]], "\n")
