# Fits Koch's model to a NONMEM table by FOCEi, as often as asked, and prints the CPU seconds of each.
suppressMessages(library(nlmixr2))
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[1])
rxode2::setRxThreads(1)

koch <- function() {
  ini({
    log_growth <- -2
    log_linear <- 4
    log_potency <- -7
    log_initial <- 4.7
    eta_growth ~ 0.2
    eta_linear ~ 0.2
    eta_potency ~ 0.2
    eta_initial ~ 0.2
    noise_sd <- 0.2
  })
  model({
    a <- exp(log_growth + eta_growth)
    b <- exp(log_linear + eta_linear)
    potency <- exp(log_potency + eta_potency)
    volume(0) <- exp(log_initial + eta_initial)
    d/dt(drug) <- -4 * drug
    d/dt(volume) <- 2 * a * b * volume / (2 * a * volume + b) - potency * drug * volume
    volume ~ lnorm(noise_sd)
  })
}

for (run in seq_len(as.integer(arguments[2]))) {
  cost <- system.time(
    fit <- nlmixr2(koch, table, est = "focei", control = foceiControl(print = 0))
  )
  cat("seconds", sum(cost[c(1, 2, 4, 5)]), "\n")
}
cat("typical", exp(fit$theta[1:4]), "\nsd", sqrt(diag(fit$omega)), fit$theta[5], "\n")
