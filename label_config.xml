<View>
  <RectangleLabels name="label" toName="image">
    <Label value="circle" background="#e4572e"/>
    <Label value="square" background="#1b998b"/>
    <Label value="triangle" background="#5c4d9d"/>
  </RectangleLabels>
  <KeyPoint name="click" toName="image" smartOnly="true"/>
  <Image name="image" value="$image" zoom="true" zoomControl="true"/>
</View>
