"""The fitted T-LVMOGP."""
