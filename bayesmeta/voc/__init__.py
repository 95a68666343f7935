"""Myopic, blinkered and perfect-information values, and information gain."""
