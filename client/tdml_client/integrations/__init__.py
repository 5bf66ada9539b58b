"""Jobs from the objects of training frameworks. Nothing else imports those frameworks."""
