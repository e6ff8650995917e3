"""Methods: functions of a Problem. No biology."""
