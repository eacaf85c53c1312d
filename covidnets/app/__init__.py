"""What joins the client to the tools: private servers, cohorts, the listener and evaluation."""
