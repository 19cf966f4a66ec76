"""Human-readable output: the verdict, the HTML report, model cards and the audit summary."""
