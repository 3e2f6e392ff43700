"""Learning how real lesions lie and look, and drawing new ones into real scans."""
