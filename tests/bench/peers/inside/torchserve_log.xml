<?xml version="1.0" encoding="UTF-8"?>
<!-- Warnings only: by default TorchServe writes several lines for each request. -->
<Configuration>
  <Appenders>
    <Console name="console"/>
  </Appenders>
  <Loggers>
    <Root level="warn">
      <AppenderRef ref="console"/>
    </Root>
  </Loggers>
</Configuration>
